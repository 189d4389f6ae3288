"""The check in every conversion: the traced program against the module, both run by PyTorch."""

import operator
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from torch_bridge.conversion.constant_reads import Answers, RecordReads
from torch_bridge.conversion.lowering.program import module_calls
from torch_bridge.conversion.modules import Scores, evaluating
from torch_bridge.conversion.own_gradients import CUSTOM_BACKWARD, functions_behind
from torch_bridge.conversion.precision import full_float32
from torch_bridge.errors import ConversionError
from torch_bridge.report import LOOSEST_GRADIENT_TOLERANCE, image_errors, largest_error

# A module that touches a random generator runs this often, in case only some draws matter.
_RANDOM_RUNS = 32
# A module's name, and which of its calls.
_Call = tuple[str, int]


def _summary(tensor: Tensor) -> np.ndarray:
    """Enough of a tensor to tell where two runs part: its size, its norm, and that of a part."""
    values = tensor.detach().float().flatten()
    return np.array([values.numel(), float(values.norm()), float(values[::7].norm())])


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32).nan_to_num().numpy()


@dataclass
class _Pass:
    """One image's scores and input gradient, and summaries of both at each module call."""

    scores: Any = None
    gradient: np.ndarray | None = None
    outputs: dict[_Call, np.ndarray] = field(default_factory=dict)
    gradients: dict[_Call, np.ndarray] = field(default_factory=dict)

    def record(self, calls: Sequence[_Call], output: Any) -> None:
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return

        def record_gradient(gradient: Tensor | None) -> None:
            if gradient is not None:  # a call's output is the first of its values to get one
                self.gradients = dict.fromkeys(calls, _summary(gradient)) | self.gradients

        with torch._C.DisableTorchFunction():  # these reads are not the module's own
            self.outputs |= dict.fromkeys(calls, _summary(output))
            if output.requires_grad:
                output.register_hook(record_gradient)

    def run(self, function: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
        x = image.clone().requires_grad_()
        scores = function(x.clone())  # which the module may change in place
        self.scores = _array(scores)
        weights = np.random.default_rng(0).standard_normal(scores.shape)
        try:
            (gradient,) = torch.autograd.grad(scores, x, scores.new_tensor(weights))
            self.gradient = _array(gradient)
        except RuntimeError:  # all of it runs under `no_grad`, or PyTorch has no derivative for it
            self.gradient = None
        return scores


def _random_states() -> tuple:
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes()


@contextmanager
def _differentiable() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), full_float32():
        yield


def _usable(tensor: Any, *, is_buffer: bool) -> Any:
    """Autograd refuses tensors from inference mode, and a forward pass may change a buffer."""
    must_copy = isinstance(tensor, Tensor) and (is_buffer or tensor.is_inference())
    return tensor.detach().clone() if must_copy else tensor


class _OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, y: Tensor, x: Tensor, rule: Callable[[Tensor], Tensor]) -> Tensor:
        context.rule = rule
        return y.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, context.rule(gradient), None


class _ProgramRun(fx.Interpreter):
    """Runs a traced program, with the backward passes that were traced into it."""

    def __init__(self, program: ExportedProgram, found: _Pass) -> None:
        super().__init__(program.graph_module)
        self.program, self.found, self.extra_traceback = program, found, False
        self._keys: dict[str, list[str]] = defaultdict(list)

    def __call__(self, image: Tensor) -> Tensor:
        signature = self.program.graph_signature
        tensors = {**self.program.state_dict, **self.program.constants}
        inputs = [
            image
            if spec.kind == InputKind.USER_INPUT
            else _usable(tensors[str(spec.target)], is_buffer=spec.kind != InputKind.PARAMETER)
            for spec in signature.input_specs
        ]
        kinds = [spec.kind for spec in signature.output_specs]
        # A backward pass reads values after their last use in the forward pass.
        self.garbage_collect_values = all(n.target != CUSTOM_BACKWARD for n in self.graph.nodes)
        return self.run(*inputs)[kinds.index(OutputKind.USER_OUTPUT)]

    def _backward(self, arriving: fx.Node, leaving: fx.Node, gradient: Tensor) -> Tensor:
        values, node = {arriving: gradient}, arriving
        while node is not leaving and node < leaving:
            node = node.next
            if node.op == "call_function":
                given = fx.map_arg((node.args, node.kwargs), lambda n: values.get(n, self.env[n]))
                values[node] = operator.call(node.target, *given[0], **given[1])  # type: ignore[arg-type]
        return values.get(leaving, self.env[leaving])

    def run_node(self, node: fx.Node) -> Any:
        if node.target == CUSTOM_BACKWARD:
            y, x, arriving, leaving = node.args
            rule = partial(self._backward, arriving, leaving)  # type: ignore[arg-type]
            result = _OwnBackward.apply(self.env[y], self.env[x], rule)  # type: ignore[index]
        elif node.target == torch.ops.aten.copy.default:  # only `copy_` has a derivative
            like, values, *_ = self.fetch_args_kwargs_from_env(node)[0]
            result = like.clone().copy_(values)
        else:
            result = super().run_node(node)
        calls = []
        for key, name, _ in module_calls(node):
            if key not in self._keys[name]:
                self._keys[name].append(key)
            calls.append((name, self._keys[name].index(key)))
        self.found.record(calls, result)
        return result


def _differ(first: np.ndarray | None, second: np.ndarray | None, tolerance: float) -> bool:
    """Of two summaries. A missing gradient is one of zeros, and other sizes are other tensors."""
    if first is None or second is None:
        return any(own is not None and own[1] > 0 for own in (first, second))
    return first[0] == second[0] and not np.allclose(first, second, tolerance, 0, equal_nan=True)


class SelfCheck:
    """Runs the module on two images. `verify` then holds a traced program to what it did.

    Attributes:
        functions: The module's own autograd Functions.
        answers: What the module read from tensors that do not depend on the image.
    """

    def __init__(self, scores: Scores, images: Tensor) -> None:
        self._scores, self._images = scores, images
        self._tolerance = max(1e-4, 8 * torch.finfo(images.dtype).eps)
        self.functions: list[Any] = []
        self.answers: Answers = {}
        with _differentiable(), evaluating(scores):
            self._state = {
                name: _usable(tensor, is_buffer=not isinstance(tensor, nn.Parameter))
                for name, tensor in (*scores.named_parameters(), *scores.named_buffers())
            }
            before = str(_random_states())
            self._passes = [self._run_module(0), self._run_module(1)]
            if str(_random_states()) != before:
                self._passes += [self._run_module(run) for run in range(2, _RANDOM_RUNS)]

    def _run_module(self, run: int) -> _Pass:
        found, calls = _Pass(), Counter[str]()

        def record(name: str, submodule: nn.Module, inputs: Any, output: Any) -> None:
            found.record([(name, calls[name])], output)
            calls[name] += 1

        def call(x: Tensor) -> Tensor:
            with RecordReads(x) as reads:
                scores = torch.func.functional_call(self._scores, self._state, x)
            if run == 0:
                self.answers, self.functions = reads.answers, functions_behind(scores)
            return scores

        with ExitStack() as hooks:
            for name, submodule in self._scores.module.named_modules():
                if not isinstance(submodule, torch.jit.ScriptModule):  # which takes no hooks
                    hooks.enter_context(submodule.register_forward_hook(partial(record, name)))
            found.run(call, self._images[run % 2, None])
        return found

    def _place(self, call: _Call | None) -> str:
        name = call[0] if call else ""
        kind = type(self._scores.module.get_submodule(name)).__name__
        return f"module {name!r} ({kind})" if name else f"the model's own forward ({kind})"

    def _first_other_output(self, own: _Pass, traced: _Pass) -> _Call | None:
        for call, summary in own.outputs.items():
            if call in traced.outputs and _differ(summary, traced.outputs[call], 1e-6):
                return call
        return None

    def _last_right_gradient(self, own: _Pass, traced: _Pass) -> _Call | None:
        """Going backward, the fault lies in the last module whose output has the right gradient."""
        right = None
        for call in reversed([call for call in own.outputs if call in traced.outputs]):
            if _differ(own.gradients.get(call), traced.gradients.get(call), 1e-3):
                break
            right = call
        return right

    def verify(self, program: ExportedProgram) -> None:
        """Raise a `ConversionError` that names the place, if the program is another function."""
        traced = [_Pass(), _Pass()]
        with _differentiable():
            for found, image in zip(traced, self._images, strict=True):
                found.run(_ProgramRun(program, found), image[None])
        for run, own in enumerate(self._passes):
            if not largest_error(traced[run % 2].scores, own.scores) <= self._tolerance:
                raise ConversionError(
                    "The module's scores are not those of its trace. They part in "
                    f"{self._place(self._first_other_output(own, traced[run % 2]))}. Does it draw "
                    "from `random` or NumPy in eval mode, change from call to call, or compute "
                    "outside PyTorch? A trace would freeze that."
                )
        errors = [
            image_errors(
                0 * own.gradient if ours.gradient is None else ours.gradient, own.gradient
            )[0]
            for own, ours in zip(self._passes, traced, strict=False)
            if own.gradient is not None
        ]
        # One image may lie on a kink, where rounding decides. A fault shows on both.
        if errors and min(errors) > max(LOOSEST_GRADIENT_TOLERANCE, self._tolerance):
            raise ConversionError(
                f"The module's gradient is {min(errors):.0%} away from that of its trace. They "
                f"part in {self._place(self._last_right_gradient(self._passes[0], traced[0]))}. A "
                "trace keeps no hook on gradients and no write to `.data`. Remove it, or write it "
                "as the `backward` of a torch.autograd.Function, which is kept."
            )
