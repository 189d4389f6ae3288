"""Converted models as safetensors files, which open without PyTorch and run no code."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxperturb.io.files import PathLike, replacing
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.entries import Entry, Weights
from jaxperturb.model.graph import Graph, Layer, Node
from jaxperturb.model.graph.bfloat16 import BFLOAT16
from jaxperturb.model.graph.operators import FROZEN, find_operator
from jaxperturb.model.graph.structure import prune
from jaxperturb.model.inputs import check_model
from jaxperturb.model.network import BatchNorm, ConvertedNetwork, Modes
from jaxperturb.model.preprocessing import Preprocessing
from jaxperturb.ops.windows import Window
from jaxperturb.types import Json

MODEL_FORMAT = 2
# The entry of the file's metadata that describes all but the weights, as JSON.
_METADATA_KEY = "jaxperturb"


def save_model(model: Classifier, path: PathLike) -> None:
    """Write a converted model to one file, which `load_model` opens without PyTorch.

    The file holds the graph, weights, normalisation, preprocessing, head and class names.

    Args:
        model: A Classifier from `torch_bridge` or from training. One that wraps a JAX function
            cannot be saved, since that function is code.
        path: The file to write, such as "net.safetensors". An earlier file is replaced.

    Example:
        >>> import jaxperturb as jp
        >>> network = jp.GaborNetwork("lenet", (16, 16, 1), 3)
        >>> model = jp.Training.start(network).model
        >>> jp.save_model(model, "lenet.safetensors")
        >>> jp.load_model("lenet.safetensors").input_shape
        (16, 16, 1)
    """
    check_model(model)
    graph = model.function
    if not isinstance(graph, Graph):
        raise TypeError("Only a converted model is data. Save a JAX function's weights yourself.")
    if any(node.op in FROZEN or node.op.startswith(BFLOAT16) for node in graph.nodes):
        raise ValueError("Save the model itself, not its frozen form, which is tied to a device.")
    description = {
        "format": MODEL_FORMAT,
        "graph": {name: part for name, part in asdict(graph).items() if name != "stages"},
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
    """Return the JSON that `save_model` stored in a file, or None if it has none."""
    try:
        with safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get(_METADATA_KEY)
    except SafetensorError:
        return None


def is_saved_model(path: PathLike) -> bool:
    """Whether `save_model` wrote this file."""
    return _description(path) is not None


def with_options(model: Classifier, path: PathLike, options: Mapping[str, Json]) -> Classifier:
    """Apply options of `torch_bridge.load` to a file's model. Only its head can still change."""
    if fixed := [f"`{name}`" for name in options if name not in ("task", "tolerance")]:
        raise ValueError(f"{path} is already converted, so {', '.join(fixed)} cannot change.")
    if not options:
        return model
    return model.with_task(options.get("task", model.head().task), options.get("tolerance"))


def _tuples(value: Json) -> Json:
    """Turn JSON's nested lists back into the tuples that they were."""
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _read_setting(name: str, value: Json) -> object:
    """Restore the type of a node's setting."""
    if name == "window":
        return Window._make(value)
    if name == "nodes":  # a nested graph
        return tuple(map(_read_node, value))
    return value


def _read_node(fields: Json) -> Node:
    node = Node(*_tuples(fields))
    find_operator(node.op)  # raises for an operator that this version lacks
    settings = tuple((name, _read_setting(name, value)) for name, value in node.settings)
    return node._replace(settings=settings)


def _read_graph(stored: Json) -> Graph:
    return Graph(
        tuple(stored["input_shape"]),
        tuple(map(_read_node, stored["nodes"])),
        stored["output"],
        tuple(Layer(*_tuples(layer)) for layer in stored["layers"]),
        tuple(stored.get("buffers", ())),
    )


def describe_network(network: ConvertedNetwork) -> Json:
    """Return all of a converted network but its constants, as JSON values."""
    evaluating, training, batch_norms = network.modes
    return {
        "name": network.name,
        "graphs": [asdict(evaluating), asdict(training)],
        "batch_norms": batch_norms,
        "tensors": network.tensors,
        "keys": network.keys,
        "mean": network.mean,
        "std": network.std,
        "class_names": network.class_names,
        "preprocessing": asdict(network.preprocessing),
        "task": network.task,
    }


def read_network(stored: Json, constants: Weights) -> ConvertedNetwork:
    """Undo `describe_network`."""
    evaluating, training = map(_read_graph, stored["graphs"])
    batch_norms = tuple(BatchNorm(*fields) for fields in stored["batch_norms"])
    return ConvertedNetwork(
        stored["name"],
        Modes(evaluating, training, batch_norms),
        {name: Entry(*_tuples(fields)) for name, fields in stored["tensors"].items()},
        stored["keys"],
        constants,
        mean=tuple(stored["mean"]),
        std=tuple(stored["std"]),
        class_names=_tuples(stored["class_names"]),
        preprocessing=Preprocessing(**stored["preprocessing"]),
        task=stored["task"],
    )


def _from_format_1(
    graph: Graph, weights: dict[str, np.ndarray]
) -> tuple[Graph, dict[str, np.ndarray]]:
    """Upgrade a model of format 1, which has no head.

    There, a binary model's graph ends in a node that turns its score z into the logits (0, z).
    The head now does that, so the node is removed.
    """
    if not graph.nodes:
        return graph, weights
    last = graph.nodes[-1]
    ends_in_pair = last.name == graph.output and last.op == "concatenate" and last.shape == (2,)
    if not ends_in_pair:
        return graph, weights
    zero, score = map(str, last.inputs)
    if zero not in weights or weights[zero].any():
        return graph, weights
    nodes, weights = prune(graph.nodes, weights, [score])
    return replace(graph, nodes=nodes, output=score), weights


def load_model(path: PathLike) -> Classifier:
    """Read a model that `save_model` wrote. This needs no PyTorch, and runs no code from the file.

    Args:
        path: The .safetensors file.

    Returns:
        The Classifier, with its weights on the default device.

    Example:
        >>> import jaxperturb as jp
        >>> network = jp.GaborNetwork("lenet", (16, 16, 1), 3)
        >>> jp.save_model(jp.Training.start(network).model, "lenet.safetensors")
        >>> jp.load_model("lenet.safetensors").class_count()
        3
    """
    text = _description(path)
    if text is None:
        raise ValueError(f"{path} is damaged, or was not written by jaxperturb.save_model.")
    description = json.loads(text)
    if description["format"] > MODEL_FORMAT:
        raise ValueError(
            f"{path} has model format {description['format']}, and this jaxperturb reads up to "
            f"{MODEL_FORMAT}. Upgrade it."
        )
    graph = _read_graph(description["graph"])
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
