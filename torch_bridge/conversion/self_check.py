"""The check in every conversion: the trace must give the module's scores and input gradient.

Both sides run in PyTorch, so nothing is compiled. `torch_bridge.compare` checks the JAX side.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.export import ExportedProgram

from torch_bridge.conversion.constant_reads import RecordedReads, RecordReads
from torch_bridge.conversion.custom_gradients import find_autograd_functions
from torch_bridge.conversion.interpreter import CallId, ProgramInterpreter, weights_to_run
from torch_bridge.conversion.lowering.program import describe_module
from torch_bridge.conversion.modules import ScoresModule, evaluating
from torch_bridge.conversion.precision import full_float32
from torch_bridge.errors import ConversionError
from torch_bridge.report import LOOSEST_GRADIENT_TOLERANCE, image_errors, largest_error

# A module that uses a random generator runs this many times, in case only some draws matter.
_RANDOM_RUNS = 32
# Relative tolerances that only locate a fault, once the scores or the gradient have shown one.
_OUTPUT_TOLERANCE = 1e-6
_GRADIENT_TOLERANCE = 1e-3


class _Summary(NamedTuple):
    """Enough of a tensor to tell whether two runs differ in it."""

    size: int
    norm: float
    # Of every seventh entry. Unlike the norm of all, it changes if the entries are only permuted.
    sample_norm: float


def _summarize(tensor: Tensor) -> _Summary:
    values = tensor.detach().float().flatten()
    return _Summary(values.numel(), float(values.norm()), float(values[::7].norm()))


def _differ(first: _Summary | None, second: _Summary | None, tolerance: float) -> bool:
    """Whether two summaries show a difference. None stands for a gradient of zeros."""
    if first is None or second is None:
        return any(summary is not None and summary.norm > 0 for summary in (first, second))
    if first.size != second.size:
        return False  # The two runs recorded different tensors, which says nothing.
    return not np.allclose(first, second, rtol=tolerance, atol=0, equal_nan=True)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32).nan_to_num().numpy()


@dataclass
class _Recording:
    """One forward and backward pass on one image.

    Attributes:
        scores: The class scores.
        input_gradient: That of a fixed random combination of the scores, or None if there is none.
        outputs: A summary of the output of each submodule call.
        gradients: A summary of the gradient at each of those outputs.
        draws_noise: Whether the pass drew from PyTorch's generator.
    """

    scores: np.ndarray = field(init=False)
    input_gradient: np.ndarray | None = None
    outputs: dict[CallId, _Summary] = field(default_factory=dict)
    gradients: dict[CallId, _Summary] = field(default_factory=dict)
    draws_noise: bool = False

    def record(self, calls: Sequence[CallId], output: object) -> None:
        """Record `output`, and later its gradient, as the latest result of each of `calls`."""
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return

        def record_gradient(gradient: Tensor | None) -> None:
            if gradient is None:
                return
            summary = _summarize(gradient)
            for call in calls:
                # Of all the values within a call, its output is the first to get a gradient.
                self.gradients.setdefault(call, summary)

        with torch._C.DisableTorchFunction():  # `RecordReads` must not see our own reads.
            self.outputs |= dict.fromkeys(calls, _summarize(output))
            if output.requires_grad:
                output.register_hook(record_gradient)

    def run(self, function: Callable[[Tensor], Tensor], image: Tensor, seed: int) -> None:
        """Fill in the scores and the input gradient of `function` on a batch of one image.

        With the same `seed`, a module and its trace draw the same noise from PyTorch.
        """
        x = image.clone().requires_grad_()
        with torch.random.fork_rng([image.device] if image.is_cuda else []):
            generators = [torch.default_generator]
            if image.is_cuda:
                generators.append(torch.cuda.default_generators[image.device.index])
            states = [generator.manual_seed(seed).get_state() for generator in generators]
            scores = function(x.clone())  # The module may change its input in place.
            pairs = zip(generators, states, strict=True)
            self.draws_noise = any(not torch.equal(g.get_state(), state) for g, state in pairs)
        self.scores = _to_numpy(scores)
        weights = np.random.default_rng(0).standard_normal(scores.shape)
        try:
            (gradient,) = torch.autograd.grad(scores, x, scores.new_tensor(weights))
        except RuntimeError:  # It all runs under `no_grad`, or PyTorch has no derivative for it.
            return
        self.input_gradient = _to_numpy(gradient)


def _first_wrong_output(expected: _Recording, traced: _Recording) -> CallId | None:
    for call, summary in expected.outputs.items():
        if call in traced.outputs and _differ(summary, traced.outputs[call], _OUTPUT_TOLERANCE):
            return call
    return None


def _last_right_gradient(expected: _Recording, traced: _Recording) -> CallId | None:
    """Going backward, the fault lies in the last module whose output has the right gradient."""
    last_right = None
    for call in reversed([call for call in expected.outputs if call in traced.outputs]):
        if _differ(expected.gradients.get(call), traced.gradients.get(call), _GRADIENT_TOLERANCE):
            break
        last_right = call
    return last_right


def random_state() -> str:
    """The state of Python's and NumPy's global generators, in a comparable form."""
    return str((random.getstate(), np.random.get_state()))


@contextmanager
def with_exact_gradients() -> Iterator[None]:
    """Turn autograd on, whatever mode the caller is in, and reduced precision off."""
    with torch.inference_mode(False), torch.enable_grad(), full_float32():
        yield


class SelfCheck:
    """Runs the module on two images and records what it does. `verify` then checks a trace.

    Attributes:
        autograd_functions: The module's own autograd Functions.
        constant_reads: What the module read from tensors that do not depend on the image.
    """

    def __init__(self, scores: ScoresModule, images: Tensor) -> None:
        self._scores = scores
        self._images = images
        self._tolerance = max(1e-4, 8 * torch.finfo(images.dtype).eps)
        self.autograd_functions: list[type[Function]] = []
        self.constant_reads: RecordedReads = {}
        with with_exact_gradients(), evaluating(scores):
            self._weights = weights_to_run(scores)
            state_before = random_state()
            self._recordings = [self._run_module(0), self._run_module(1)]
            if random_state() != state_before or self._recordings[0].draws_noise:
                self._recordings += [self._run_module(run) for run in range(2, _RANDOM_RUNS)]

    def _run_module(self, run: int) -> _Recording:
        """Record one pass. Runs alternate between the two images."""
        recording = _Recording()
        call_counts = Counter[str]()

        def record(name: str, submodule: nn.Module, inputs: object, output: object) -> None:
            recording.record([CallId(name, call_counts[name])], output)
            call_counts[name] += 1

        def forward(x: Tensor) -> Tensor:
            with RecordReads(x) as recorder:
                scores = torch.func.functional_call(self._scores, self._weights, x)
            if run == 0:
                self.constant_reads = recorder.constant_reads
                self.autograd_functions = find_autograd_functions(scores)
            return scores

        with ExitStack() as hooks:
            for name, submodule in self._scores.module.named_modules():
                if not isinstance(submodule, torch.jit.ScriptModule):  # These take no hooks.
                    hooks.enter_context(submodule.register_forward_hook(partial(record, name)))
            recording.run(forward, self._images[run % 2, None], run)
        return recording

    def verify(self, program: ExportedProgram) -> None:
        """Raise a `ConversionError` that names the submodule, if the trace is not the module."""
        traced = [_Recording() for _ in self._recordings]
        with with_exact_gradients():
            for run, recording in enumerate(traced):
                interpreter = ProgramInterpreter(program, recording.record)
                recording.run(interpreter, self._images[run % 2, None], run)
        self._verify_scores(traced)
        self._verify_gradients(traced)

    def _verify_scores(self, traced: Sequence[_Recording]) -> None:
        for expected, actual in zip(self._recordings, traced, strict=True):
            agree = largest_error(actual.scores, expected.scores) <= self._tolerance
            if not agree:
                raise ConversionError(
                    "The module's scores are not those of its trace. They first differ in "
                    f"{self._describe(_first_wrong_output(expected, actual))}. Does it draw "
                    "from `random` or NumPy in eval mode, branch on a draw, change from call to "
                    "call, or compute outside PyTorch? A trace would freeze that."
                )

    def _verify_gradients(self, traced: Sequence[_Recording]) -> None:
        errors = []
        for expected, actual in zip(self._recordings, traced, strict=True):
            if expected.input_gradient is None:
                continue
            gradient = actual.input_gradient
            if gradient is None:
                gradient = np.zeros_like(expected.input_gradient)
            errors += image_errors(gradient, expected.input_gradient)
        # One image may lie on a non-smooth point, where rounding decides. A fault shows on both.
        error = min(errors, default=0)
        if error > max(LOOSEST_GRADIENT_TOLERANCE, self._tolerance):
            culprit = _last_right_gradient(self._recordings[0], traced[0])
            raise ConversionError(
                f"The module's gradient is {error:.0%} away from that of its trace. They first "
                f"differ in {self._describe(culprit)}. A trace keeps no hook on gradients and no "
                "write to `.data`. Remove it, or write it as the `backward` of a "
                "torch.autograd.Function, which is kept."
            )

    def _describe(self, call: CallId | None) -> str:
        name = call.name if call else ""
        return describe_module(name, type(self._scores.module.get_submodule(name)).__name__)
