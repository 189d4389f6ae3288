"""Converted models as safetensors files, which open without PyTorch and run no code."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxperturb.io.files import PathLike, replacing
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.graph import Graph, Layer, Node
from jaxperturb.model.graph.operators import FROZEN, find_operator
from jaxperturb.model.graph.structure import prune
from jaxperturb.model.preprocessing import Preprocessing
from jaxperturb.ops.windows import Window

MODEL_FORMAT = 2
_METADATA_KEY = "jaxperturb"


def save_model(model: Classifier, path: PathLike) -> None:
    """Write a converted model, with its normalisation, preprocessing, head and class names."""
    graph = model.function
    if not isinstance(graph, Graph):
        raise TypeError("Only a converted model is data. Save a JAX function's weights yourself.")
    if any(node.op in FROZEN for node in graph.nodes):
        raise ValueError("Save the model itself, not its frozen form, which is tied to a device.")
    description = {
        "format": MODEL_FORMAT,
        "graph": asdict(graph),
        "mean": model.mean,
        "std": model.std,
        "class_names": model.class_names,
        "preprocessing": asdict(model.preprocessing),
        "head": model.head().keywords(),
    }
    arrays = {name: np.asarray(weight, order="C") for name, weight in model.weights.items()}
    with replacing(path) as temporary:
        save_file(arrays, temporary, metadata={_METADATA_KEY: json.dumps(description)})


def _description(path: PathLike) -> str | None:
    try:
        with safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get(_METADATA_KEY)
    except SafetensorError:
        return None


def is_saved_model(path: PathLike) -> bool:
    return _description(path) is not None


def load_with_options(path: PathLike, options: Mapping[str, Any]) -> Classifier:
    """A saved model, with those options of `torch_bridge.load` that can still change."""
    if fixed := [name for name in options if name not in ("task", "tolerance")]:
        raise ValueError(f"{path} is already converted, so {', '.join(fixed)} cannot change.")
    model = load_model(path)
    return model.with_task(**{"task": model.head().task, **options}) if options else model


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _node(fields: list) -> Node:
    node = Node(*_tuples(fields))
    find_operator(node.op)
    readers: dict[str, Any] = {"window": Window._make, "nodes": lambda own: tuple(map(_node, own))}
    settings = tuple((k, readers[k](v) if k in readers else v) for k, v in node.settings)
    return node._replace(settings=settings)


def _from_format_1(graph: Graph, weights: dict[str, Any]) -> tuple[Graph, dict[str, Any]]:
    """Format 1 has no head. It holds a single score z as the logits (0, z), within its graph."""
    last = graph.nodes[-1] if graph.nodes else None
    if not last or (last.name, last.op, last.shape) != (graph.output, "concatenate", (2,)):
        return graph, weights
    zero, score = map(str, last.inputs)
    if zero not in weights or weights[zero].any():
        return graph, weights
    nodes, weights = prune(graph.nodes, weights, [score])
    return replace(graph, nodes=nodes, output=score), weights


def load_model(path: PathLike) -> Classifier:
    """Read what `save_model` wrote, onto the default device."""
    text = _description(path)
    if text is None:
        raise ValueError(f"{path} is damaged, or was not written by jaxperturb.save_model.")
    description = json.loads(text)
    if description["format"] > MODEL_FORMAT:
        raise ValueError(
            f"{path} has model format {description['format']}, and this jaxperturb reads up to "
            f"{MODEL_FORMAT}. Upgrade it."
        )
    stored = description["graph"]
    graph = Graph(
        tuple(stored["input_shape"]),
        tuple(map(_node, stored["nodes"])),
        stored["output"],
        tuple(Layer(*_tuples(layer)) for layer in stored["layers"]),
        tuple(stored.get("buffers", ())),
    )
    with safe_open(path, "numpy") as file:
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if description["format"] == 1:
        graph, weights = _from_format_1(graph, weights)
    return Classifier(
        graph,
        jax.device_put(weights),
        input_shape=graph.input_shape,
        mean=description["mean"],
        std=description["std"],
        class_names=description["class_names"],
        preprocessing=Preprocessing(**description["preprocessing"]),
        **description.get("head", {}),
    )
