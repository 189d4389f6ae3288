"""The table of all operators that a graph may call, and the interpreter that calls them."""

from collections.abc import Iterable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxperturb.model.graph.bfloat16 import BFLOAT16, in_bfloat16
from jaxperturb.model.graph.fast_operators import FROZEN, TRAINING
from jaxperturb.model.graph.node import Node
from jaxperturb.model.graph.plain_operators import PLAIN, Operator


def find_operator(name: str) -> Operator:
    """Return the operator with this name, or raise a `ValueError` that says why there is none."""
    if name.startswith(BFLOAT16):
        inner = name.removeprefix(BFLOAT16)
        return partial(in_bfloat16, inner, find_operator(inner))
    if name not in OPERATORS:
        raise ValueError(
            f"The model uses the operator {name!r}, which this process does not know. It was saved "
            "by a newer jaxperturb, or with a lowering that must be registered first."
        )
    return OPERATORS[name]


def perturbed(value: Array, perturbation: Array | None) -> Array:
    """Add a perturbation with as many elements as `value`, if there is one."""
    return value if perturbation is None else value + perturbation.reshape(value.shape)


def run_nodes(
    nodes: Iterable[Node], values: dict[str, Array], perturbations: Mapping[str, Array | None]
) -> None:
    """Run the nodes in order, reading their inputs from `values` and storing their results there.

    If `perturbations` has an array under a node's name, it is added to that node's result.
    """
    for node in nodes:
        inputs = [values[name] if isinstance(name, str) else name for name in node.inputs]
        result = find_operator(node.op)(*inputs, **dict(node.settings))
        values[node.name] = perturbed(result, perturbations.get(node.name))


def _custom_backward(
    y: Array, x: Array, *saved: Array, nodes: tuple[Node, ...], reads: tuple[str, ...], result: str
) -> Array:
    """Return `y`, with a custom VJP that runs the `backward` of a `torch.autograd.Function`.

    The gradient of `y` also passes through unchanged, so these calls can be chained.

    Args:
        y: The Function's output.
        x: The input that gets a gradient.
        saved: The other values that the backward pass needs.
        nodes: The backward pass, as a nested graph.
        reads: The names under which `nodes` read the gradient of `y`, and then each of `saved`.
        result: The name of the node that holds the gradient of `x`.
    """
    shape, dtype = x.shape, x.dtype

    def backward(saved: tuple[Array, ...], gradient: Array) -> tuple[Array, Array, None]:
        values = dict(zip(reads, (gradient, *saved), strict=True))
        run_nodes(nodes, values, {})
        return gradient, jnp.broadcast_to(values[result], shape).astype(dtype), None

    identity = jax.custom_vjp(lambda y, x, saved: y)
    identity.defvjp(lambda y, x, saved: (y, saved), backward)
    return identity(y, x, saved)


# `torch_bridge.register_lowering` adds users' operators to this table.
OPERATORS: dict[str, Operator] = {
    **PLAIN,
    "custom_backward": _custom_backward,
    **FROZEN,
    **TRAINING,
}
BUILT_IN_OPERATORS = frozenset(OPERATORS)
