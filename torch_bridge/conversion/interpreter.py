"""Running a traced program in PyTorch, with the custom backward passes that were traced into it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from torch_bridge.conversion.custom_gradients import CUSTOM_BACKWARD
from torch_bridge.conversion.lowering.program import module_calls


class CallId(NamedTuple):
    """Identifies one call of a submodule, alike in the module and in its trace."""

    name: str
    earlier_calls: int


def safe_to_run(tensor: Tensor, *, is_buffer: bool) -> Tensor:
    """Copy a buffer, which a forward pass may change, or an inference-mode tensor.

    Autograd refuses the latter. Anything else is returned as it is.
    """
    must_copy = isinstance(tensor, Tensor) and (is_buffer or tensor.is_inference())
    return tensor.detach().clone() if must_copy else tensor


def weights_to_run(module: nn.Module) -> dict[str, Tensor]:
    """The tensors with which `functional_call` runs a module without changing it."""
    return {
        name: safe_to_run(tensor, is_buffer=not isinstance(tensor, nn.Parameter))
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
    }


class _CustomBackward(torch.autograd.Function):
    """Returns `y`, and in the backward pass sends `backward(y's gradient)` to `x`."""

    @staticmethod
    def forward(context: Any, y: Tensor, x: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
        context.traced_backward = backward
        return y.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, context.traced_backward(gradient), None


class ProgramInterpreter(fx.Interpreter):
    """Calling this on an image runs the program once, and returns its scores.

    Args:
        program: The trace.
        on_result: Called with the submodule calls that a node is part of, and the node's result.
    """

    def __init__(
        self, program: ExportedProgram, on_result: Callable[[Sequence[CallId], object], None]
    ) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        # A traced backward pass reads values after their last use in the forward pass.
        self.garbage_collect_values = all(n.target != CUSTOM_BACKWARD for n in self.graph.nodes)
        self._program = program
        self._on_result = on_result
        self._call_keys: dict[str, list[str]] = defaultdict(list)

    def __call__(self, image: Tensor) -> Tensor:
        signature = self._program.graph_signature
        tensors = {**self._program.state_dict, **self._program.constants}
        inputs = []
        for spec in signature.input_specs:
            if spec.kind == InputKind.USER_INPUT:
                inputs.append(image)
            else:
                is_buffer = spec.kind != InputKind.PARAMETER
                inputs.append(safe_to_run(tensors[str(spec.target)], is_buffer=is_buffer))
        output_kinds = [spec.kind for spec in signature.output_specs]
        return self.run(*inputs)[output_kinds.index(OutputKind.USER_OUTPUT)]

    def run_node(self, node: fx.Node) -> object:
        if node.target == CUSTOM_BACKWARD:
            y, x, y_gradient, x_gradient = (arg for arg in node.args if isinstance(arg, fx.Node))
            backward = partial(self._run_backward, y_gradient, x_gradient)
            result = _CustomBackward.apply(self.env[y], self.env[x], backward)
        elif node.target == torch.ops.aten.copy.default:  # Only `copy_` has a derivative.
            (destination, source, *_), _ = self.fetch_args_kwargs_from_env(node)
            result = destination.clone().copy_(source)
        else:
            result = super().run_node(node)
        self._on_result(self._call_ids(node), result)
        return result

    def _run_backward(self, y_gradient: fx.Node, x_gradient: fx.Node, gradient: Tensor) -> Tensor:
        """Run the nodes from `y_gradient` to `x_gradient` again, now on the real gradient."""
        new_values = {y_gradient: gradient}

        def value_of(node: fx.Node) -> Tensor:
            return new_values.get(node, self.env[node])

        node = y_gradient
        while node is not x_gradient and node < x_gradient:
            node = node.next
            if node.op == "call_function" and callable(node.target):
                args = fx.map_arg(node.args, value_of)
                kwargs = fx.map_arg(node.kwargs, value_of)
                new_values[node] = node.target(*args, **kwargs)
        return value_of(x_gradient)

    def _call_ids(self, node: fx.Node) -> list[CallId]:
        ids = []
        for call in module_calls(node):
            keys = self._call_keys[call.name]
            if call.key not in keys:
                keys.append(call.key)
            ids.append(CallId(call.name, keys.index(call.key)))
        return ids
