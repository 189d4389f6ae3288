"""Lowerings that users write, as JAX functions in PyTorch's own layout."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import torch
from jax import Array
from torch.library import CustomOpDef

from jaxperturb.model.graph.operators import OPERATORS
from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Value
from torch_bridge.conversion.lowering.registry import LOWERINGS

Function = TypeVar("Function", bound=Callable[..., object])

# A node's settings cannot hold arrays. There `(_TENSOR, i)` stands for the node's input number i.
_TENSOR = "<tensor>"


def register_lowering(operator: Callable[..., object] | str) -> Callable[[Function], Function]:
    """Teach `convert` a PyTorch operator, or replace its translation, with a JAX function.

    The decorated function takes the operator's own arguments, with JAX arrays for tensors, and
    returns what the operator returns. It sees a batch of one image, in PyTorch's layout. A saved
    model that uses it loads only after the same registration.

    Args:
        operator: Such as `torch.ops.aten.cumsum`, one overload of it, its name "aten.cumsum", or
            an operator made with `torch.library.custom_op`.

    Returns:
        A decorator, which registers the function and returns it unchanged.

    Example:
        >>> import jax.numpy as jnp
        >>> import torch
        >>> import torch_bridge as tb
        >>> @tb.register_lowering(torch.ops.aten.logcumsumexp)
        ... def logcumsumexp(x, dim):
        ...     return jnp.log(jnp.cumsum(jnp.exp(x), dim))
        >>> class Net(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x.flatten(1).logcumsumexp(1).exp()
        >>> model = tb.convert(Net(), (2, 2, 1))
        >>> model(jnp.zeros((1, 2, 2, 1))).round().tolist()
        [[1.0, 2.0, 3.0, 4.0]]
    """
    if isinstance(operator, CustomOpDef):
        operator = operator._opoverload
    name = str(operator).replace("::", ".")
    op = f"registered:{name}"

    def register(function: Function) -> Function:
        if op in OPERATORS:
            jax.clear_caches()  # Programs are cached by the operator's name, not by its code.
        OPERATORS[op] = partial(_run, function)
        LOWERINGS[name] = partial(_lower, op)
        # A built-in lowering for a single overload would otherwise take precedence.
        for overload in [key for key in LOWERINGS if key.startswith(f"{name}.")]:
            del LOWERINGS[overload]
        return function

    return register


def _lower(op: str, b: Builder, *args: object, **kwargs: object) -> Value | list[Value]:
    """Add a node for each result of the operator. Its arguments become the nodes' settings."""
    inputs: list[str] = []

    def encode(argument: object) -> object:
        """Make an argument hashable and fit to be saved."""
        if isinstance(argument, Value | torch.Tensor):
            inputs.append(b.arrange(argument, range(argument.ndim)))
            return _TENSOR, len(inputs) - 1
        if isinstance(argument, list | tuple):
            return tuple(map(encode, argument))
        if isinstance(argument, int | float | str | None):
            return argument
        return str(argument).removeprefix("torch.")  # a dtype, device or layout

    settings = {"args": encode(args), "kwargs": encode(list(kwargs.items()))}
    values = []
    for index, traced in enumerate(jax.tree.leaves(b.traced_result)):
        shape = tuple(traced.shape)
        value = b.apply(op, inputs, shape, range(len(shape)), **settings, result=index)
        actual_shape = b.actual_shape(value.node)
        if actual_shape != shape:
            raise NotLowerable(
                f"has a lowering that gives shape {actual_shape}, where PyTorch gives {shape}"
            )
        values.append(value)
    return values[0] if isinstance(b.traced_result, torch.Tensor) else values


def _decode(argument: object, arrays: tuple[Array, ...]) -> object:
    """Put the arrays back into an argument that `_lower` encoded."""
    if not isinstance(argument, tuple):
        return argument
    if argument[:1] == (_TENSOR,):
        return arrays[argument[1]]
    return tuple(_decode(item, arrays) for item in argument)


def _run(function: Callable, *inputs: Array, args: tuple, kwargs: tuple, result: int) -> Array:
    """Call the user's function for each image, and return its result number `result`."""

    def one_image(*arrays: Array) -> Array:
        positional = [_decode(argument, arrays) for argument in args]
        named = {name: _decode(argument, arrays) for name, argument in kwargs}
        return jax.tree.leaves(function(*positional, **named))[result]

    # A constant has a batch axis of size 1, and serves all images.
    count = max(map(len, inputs))
    in_axes = [0 if len(x) == count else None for x in inputs]
    return jax.vmap(one_image, in_axes)(*(x if len(x) == count else x[0] for x in inputs))
