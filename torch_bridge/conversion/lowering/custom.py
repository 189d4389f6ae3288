"""Lowerings that users write, as JAX functions in PyTorch's own layout."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import torch
from jax import Array

from jaxperturb.model.graph.operators import OPERATORS
from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Value
from torch_bridge.conversion.lowering.registry import LOWERINGS

Function = TypeVar("Function", bound=Callable[..., Any])

# In a node's settings, this and an index stand for one of its inputs.
_INPUT = "<tensor>"


def _run(function: Callable, *inputs: Array, args: tuple, kwargs: tuple, result: int) -> Array:
    """Call `function` for each image. A constant has a batch axis of 1, and serves them all."""

    def restore(item: Any, arrays: tuple[Array, ...]) -> Any:
        if not isinstance(item, tuple):
            return item
        return arrays[item[1]] if item[:1] == (_INPUT,) else tuple(restore(i, arrays) for i in item)

    def one_image(*arrays: Array) -> Array:
        results = function(*restore(args, arrays), **dict(restore(kwargs, arrays)))
        return jax.tree.leaves(results)[result]

    count = max(map(len, inputs))
    in_axes = [0 if len(x) == count else None for x in inputs]
    return jax.vmap(one_image, in_axes)(*(x if len(x) == count else x[0] for x in inputs))


def _lower(op: str, b: Builder, *args: Any, **kwargs: Any) -> Value | list[Value]:
    inputs: list[str] = []

    def describe(item: Any) -> Any:
        if isinstance(item, Value | torch.Tensor):
            inputs.append(b.arrange(item, range(item.ndim)))
            return _INPUT, len(inputs) - 1
        if isinstance(item, list | tuple):
            return tuple(map(describe, item))
        if not isinstance(item, int | float | str | None):
            return str(item).removeprefix("torch.")  # a dtype, device or layout
        return item

    settings = {"args": describe(args), "kwargs": describe(list(kwargs.items()))}
    values = []
    for index, expected in enumerate(jax.tree.leaves(b.expected)):
        shape = tuple(expected.shape)
        value = b.apply(op, inputs, shape, range(len(shape)), **settings, result=index)
        if (found := b.traced_shape(value.node)) != shape:
            raise NotLowerable(
                f"has a lowering that gives shape {found}, where PyTorch gives {shape}"
            )
        values.append(value)
    return values[0] if isinstance(b.expected, torch.Tensor) else values


def register_lowering(operator: Any) -> Callable[[Function], Function]:
    """A decorator that teaches `convert` an operator, or replaces its lowering.

    The function takes the operator's own arguments, with JAX arrays for tensors, and returns what
    the operator returns. It sees a batch of one image in PyTorch's layout. A saved model that
    uses it loads only after the same registration.

    Args:
        operator: Such as `torch.ops.aten.cumsum`, one overload of it, or "aten.cumsum".
    """
    name = str(getattr(operator, "_opoverload", operator)).replace("::", ".")
    op = f"registered:{name}"

    def register(function: Function) -> Function:
        if op in OPERATORS:
            jax.clear_caches()  # programs are cached by the operator's name, not by its code
        OPERATORS[op], LOWERINGS[name] = partial(_run, function), partial(_lower, op)
        for overload in [key for key in LOWERINGS if key.startswith(f"{name}.")]:
            del LOWERINGS[overload]
        return function

    return register
