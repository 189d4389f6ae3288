"""Tracing a module's own gradient: the `backward` of its Functions, and its `no_grad` regions.

`torch.export` keeps neither. So while it traces, each Function's `forward` also runs its
`backward`, on a stand-in for the gradient, and two operators mark where that begins and ends.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree


@torch.library.custom_op("jaxperturb::gradient_of", mutates_args=())
def _gradient_of(y: Tensor) -> Tensor:
    """Stands for the gradient that will arrive at `y`."""
    return torch.zeros_like(y)


@torch.library.custom_op("jaxperturb::custom_backward", mutates_args=())
def _custom_backward(y: Tensor, x: Tensor, y_gradient: Tensor, x_gradient: Tensor) -> Tensor:
    """`y`, with the rule that turns its gradient into that of `x`."""
    return y.clone()


_gradient_of.register_fake(torch.empty_like)
_custom_backward.register_fake(lambda y, *rule: torch.empty_like(y))
GRADIENT_OF = torch.ops.jaxperturb.gradient_of.default
CUSTOM_BACKWARD = torch.ops.jaxperturb.custom_backward.default


def functions_behind(scores: Tensor) -> list[type[Function]]:
    """The Functions that the gradient of `scores` passes, apart from PyTorch's own."""
    seen, waiting = set(), [scores.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    kinds = {node._forward_cls for node in seen if hasattr(node, "_forward_cls")}
    return sorted((k for k in kinds if not k.__module__.startswith("torch.")), key=str)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class _Context:
    """The `ctx` that carries values from `forward` to `backward` within one trace."""

    def __init__(self, inputs: tuple) -> None:
        self.needs_input_grad = tuple(map(_is_float, inputs))
        self.saved_tensors: tuple = ()
        self.fixed_outputs: tuple = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = self.saved_variables = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.fixed_outputs = tensors

    def _ignore(self, *arguments: Any) -> None:
        """These only guide PyTorch's own bookkeeping."""

    mark_dirty = set_materialize_grads = save_for_forward = _ignore


def _as_tuple(result: Any) -> tuple:
    return result if isinstance(result, tuple) else (result,)


class _InOneGradMode(TorchFunctionMode):
    """Within a Function, `no_grad` decides nothing, and the trace would never see it end."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func is torch._C._set_grad_enabled else func(*args, **(kwargs or {}))


@contextmanager
def _untraced_grad_mode() -> Iterator[None]:
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(True)
    try:
        yield
    finally:
        with torch._C.DisableTorchFunction():
            torch._C._set_grad_enabled(False)


class _StandIns(TorchFunctionMode):
    """For a `backward` that differentiates a stand-in for `forward`, as BPDA does.

    Autograd cannot be traced. So the stand-in stays attached to the Function's input, and
    `routes` holds each of its outputs with the gradient that is sent into it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.routes: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, attribute = kwargs or {}, getattr(func, "__self__", None)
        if func in (Tensor.detach, Tensor.requires_grad_) or attribute is Tensor.data:
            return args[0]
        if func is torch.autograd.grad:
            self.routes += zip(args[0], pytree.tree_leaves(kwargs["grad_outputs"]), strict=True)
            return (None,) * len(args[1])
        if func is Tensor.backward:
            self.routes.append((args[0], kwargs["gradient"]))
            return None
        sets_flag = attribute is Tensor.requires_grad and len(args) > 1
        return None if sets_flag or attribute is Tensor.grad else func(*args, **kwargs)


def _with_backward(function: Any) -> Any:
    """A `forward` for the Function whose results carry its `backward`."""
    forward, takes_context = function.forward, function.setup_context is Function.setup_context

    def traced(*arguments: Any) -> Any:
        inputs = arguments[1:] if takes_context else arguments
        context = _Context(inputs)
        if takes_context:
            result = forward(context, *inputs)
        else:
            result = forward(*inputs)
            function.setup_context(context, inputs, result)
        outputs = list(_as_tuple(result))
        zeros = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in outputs]
        for place, y in enumerate(outputs):
            if not _is_float(y) or any(y is fixed for fixed in context.fixed_outputs):
                continue
            y = y.detach()
            arriving = GRADIENT_OF(y)
            # A copy, since `backward` may change its argument in place.
            given = *zeros[:place], arriving.clone(), *zeros[place + 1 :]
            with _untraced_grad_mode(), _StandIns() as stand_ins:
                gradients = _as_tuple(function.backward(context, *given))
            for x, leaving in (*zip(inputs, gradients, strict=False), *stand_ins.routes):
                if _is_float(x) and leaving is not None:
                    y = CUSTOM_BACKWARD(y, x, arriving, leaving)
            outputs[place] = y
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    def in_one_grad_mode(*arguments: Any) -> Any:
        with _InOneGradMode():
            return traced(*arguments)

    return staticmethod(in_one_grad_mode)


class DetachWithoutGradients(TorchFunctionMode):
    """Writes `no_grad` into the trace, as a `detach` on what is read under it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.is_grad_enabled() or func in (CUSTOM_BACKWARD, GRADIENT_OF):
            return result
        given = pytree.tree_leaves((args, kwargs))

        def detached(leaf: Any) -> Any:
            is_new = _is_float(leaf) and not any(leaf is argument for argument in given)
            return leaf.detach() if is_new else leaf

        return pytree.tree_map(detached, result)


@contextmanager
def tracing_backward(functions: Iterable[type[Function]]) -> Iterator[None]:
    with ExitStack() as stack:
        replacements = [(function, _with_backward(function)) for function in functions]
        for function, forward in replacements:
            stack.enter_context(patch.object(function, "forward", forward))
        yield
