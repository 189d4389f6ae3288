"""Converted models as safetensors files, which open without PyTorch and run no code."""

import json
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxperturb.classifier import Classifier
from jaxperturb.graph import Graph, Layer, Node
from jaxperturb.graph.operators import FROZEN, find_operator
from jaxperturb.io.files import PathLike, replacing
from jaxperturb.ops.windows import Window
from jaxperturb.preprocessing import Preprocessing

MODEL_FORMAT = 1
_METADATA_KEY = "jaxperturb"


def save_model(model: Classifier, path: PathLike) -> None:
    """Write a converted model, with its normalisation, preprocessing and class names."""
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


def check_unchanged(path: PathLike, options: Collection[str]) -> None:
    if options:
        raise ValueError(f"{path} is already converted, so {', '.join(options)} cannot change.")


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _node(fields: list) -> Node:
    node = Node(*_tuples(fields))
    find_operator(node.op)
    settings = tuple((k, Window(*v) if k == "window" else v) for k, v in node.settings)
    return node._replace(settings=settings)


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
    )
    with safe_open(path, "numpy") as file:
        weights = {name: jax.device_put(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    return Classifier(
        graph,
        weights,
        input_shape=graph.input_shape,
        mean=description["mean"],
        std=description["std"],
        class_names=description["class_names"],
        preprocessing=Preprocessing(**description["preprocessing"]),
    )
