"""Tracing a module's custom gradient: its autograd Functions' `backward`, and its `no_grad`.

Straight-through estimators and BPDA rely on these, and `torch.export` keeps neither. So during the
trace each Function's `forward` also runs its `backward`, between two marker operators:

    y = forward(x)
    y_gradient = gradient_of(y)                          # a placeholder
    x_gradient = backward(y_gradient)                    # traced like any other code
    y = custom_backward(y, x, y_gradient, x_gradient)

`lowering/gradients.py` then turns the operators between the markers into a custom VJP.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeGuard
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree


@torch.library.custom_op("jaxperturb::gradient_of", mutates_args=())
def _gradient_of(y: Tensor) -> Tensor:
    """A placeholder for the gradient that will arrive at `y`."""
    return torch.zeros_like(y)


@torch.library.custom_op("jaxperturb::custom_backward", mutates_args=())
def _custom_backward(y: Tensor, x: Tensor, y_gradient: Tensor, x_gradient: Tensor) -> Tensor:
    """Return `y`, and mark that the gradient of `x` is computed from that of `y` as traced."""
    return y.clone()


_gradient_of.register_fake(torch.empty_like)
_custom_backward.register_fake(lambda y, *others: torch.empty_like(y))
GRADIENT_OF = torch.ops.jaxperturb.gradient_of.default
CUSTOM_BACKWARD = torch.ops.jaxperturb.custom_backward.default


def find_autograd_functions(scores: Tensor) -> list[type[Function]]:
    """The autograd Functions that the gradient of `scores` passes through, except PyTorch's own."""
    visited = set()
    to_visit = [scores.grad_fn]
    while to_visit:
        node = to_visit.pop()
        if node is not None and node not in visited:
            visited.add(node)
            to_visit += [source for source, _ in node.next_functions]
    functions = {node._forward_cls for node in visited if hasattr(node, "_forward_cls")}
    return sorted((f for f in functions if not f.__module__.startswith("torch.")), key=str)


def _is_float_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point()


def _as_tuple(result: object) -> tuple:
    return result if isinstance(result, tuple) else (result,)


class _TracingContext:
    """Stands in for a Function's `ctx`, to carry values from `forward` to `backward` in a trace."""

    def __init__(self, inputs: tuple) -> None:
        self.needs_input_grad = tuple(map(_is_float_tensor, inputs))
        self.saved_tensors: tuple[Tensor, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = self.saved_variables = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def _ignore(self, *arguments: object) -> None:
        """The methods below only guide PyTorch's own bookkeeping."""

    mark_dirty = set_materialize_grads = save_for_forward = _ignore


class _IgnoreGradModeChanges(TorchFunctionMode):
    """Drops `no_grad` inside a Function. It has no effect there, and the trace misses its end."""

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func is torch._C._set_grad_enabled:
            return None
        return func(*args, **(kwargs or {}))


@contextmanager
def _untraced_enable_grad() -> Iterator[None]:
    """Turn gradients on, and afterwards off again, without the trace seeing either change."""
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(True)
    try:
        yield
    finally:
        with torch._C.DisableTorchFunction():
            torch._C._set_grad_enabled(False)


class _InterceptAutograd(TorchFunctionMode):
    """Handles a `backward` that differentiates a smooth surrogate for `forward`, as BPDA does.

    Autograd cannot be traced. So calls to it are only recorded, the surrogate stays attached to
    the Function's input, and JAX differentiates it later.

    Attributes:
        backward_calls: Each output of a surrogate, with the gradient that is sent into it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.backward_calls: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        attribute = getattr(func, "__self__", None)  # if `func` gets or sets a tensor's attribute
        if func in (Tensor.detach, Tensor.requires_grad_) or attribute is Tensor.data:
            return args[0]
        if func is torch.autograd.grad:
            outputs, inputs = args[:2]
            gradients = pytree.tree_leaves(kwargs["grad_outputs"])
            self.backward_calls += zip(outputs, gradients, strict=True)
            return (None,) * len(inputs)
        if func is Tensor.backward:
            self.backward_calls.append((args[0], kwargs["gradient"]))
            return None
        sets_requires_grad = attribute is Tensor.requires_grad and len(args) > 1
        if sets_requires_grad or attribute is Tensor.grad:
            return None
        return func(*args, **kwargs)


def _attach_backward(
    function: type[Function], context: _TracingContext, inputs: tuple, outputs: tuple
) -> tuple:
    """Trace `backward` once for each differentiable output, and return the marked outputs."""
    marked = list(outputs)
    zeros = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in outputs]
    for index, y in enumerate(outputs):
        if not _is_float_tensor(y) or any(y is other for other in context.non_differentiable):
            continue
        y = y.detach()
        y_gradient = GRADIENT_OF(y)
        output_gradients = list(zeros)
        output_gradients[index] = y_gradient.clone()  # `backward` may change it in place.
        with _untraced_enable_grad(), _InterceptAutograd() as autograd:
            input_gradients = _as_tuple(function.backward(context, *output_gradients))
        for x, x_gradient in (
            *zip(inputs, input_gradients, strict=False),
            *autograd.backward_calls,
        ):
            if _is_float_tensor(x) and x_gradient is not None:
                y = CUSTOM_BACKWARD(y, x, y_gradient, x_gradient)
        marked[index] = y
    return tuple(marked)


def _forward_with_backward(function: type[Function]) -> staticmethod:
    """A replacement for the Function's `forward`, which also traces its `backward`."""
    forward = function.forward
    # In the newer style of Function, `forward` has no `ctx`, and `setup_context` fills that in.
    forward_takes_context = function.setup_context is Function.setup_context

    def replacement(*arguments: object) -> object:
        with _IgnoreGradModeChanges():
            inputs = arguments[1:] if forward_takes_context else arguments
            context = _TracingContext(inputs)
            if forward_takes_context:
                result = forward(context, *inputs)
            else:
                result = forward(*inputs)
                function.setup_context(context, inputs, result)
            outputs = _attach_backward(function, context, inputs, _as_tuple(result))
        return outputs if isinstance(result, tuple) else outputs[0]

    return staticmethod(replacement)


@contextmanager
def tracing_backward(functions: Iterable[type[Function]]) -> Iterator[None]:
    """Within this context, a trace of these Functions includes their `backward`."""
    # All are made before any is installed, since one Function may inherit another's `forward`.
    replacements = [(function, _forward_with_backward(function)) for function in functions]
    with ExitStack() as stack:
        for function, forward in replacements:
            stack.enter_context(patch.object(function, "forward", forward))
        yield


class DetachUnderNoGrad(TorchFunctionMode):
    """Writes `no_grad` into the trace, as a `detach` on every tensor that is computed under it."""

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if torch.is_grad_enabled() or func in (CUSTOM_BACKWARD, GRADIENT_OF):
            return result
        arguments = pytree.tree_leaves((args, kwargs))

        def detach_if_new(leaf: object) -> object:
            is_new = not any(leaf is argument for argument in arguments)
            return leaf.detach() if _is_float_tensor(leaf) and is_new else leaf

        return pytree.tree_map(detach_if_new, result)
