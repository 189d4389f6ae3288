"""Running a user's module as a classifier, without changing it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from jaxperturb.types import AnyArray
from torch_bridge.errors import ConversionError


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in eval mode, and afterwards put each submodule back in the mode it had."""
    was_training = {submodule: submodule.training for submodule in module.modules()}
    try:
        if any(was_training.values()):
            module.eval()
        yield
    finally:
        for submodule, training in was_training.items():
            submodule.training = training


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers by their paths. A tied one is there under each of its paths."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(chain(parameters, module.named_buffers(remove_duplicate=False)))


def _first_weight(module: nn.Module) -> torch.Tensor:
    """A tensor of the floating-point type, and on the device, that the module computes with."""
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


def example_input(module: nn.Module, input_shape: Sequence[int]) -> torch.Tensor:
    """A batch of one black (H, W, C) image, as the module takes it."""
    height, width, channels = input_shape
    return _first_weight(module).new_zeros(1, channels, height, width)


def pixels_for(module: nn.Module, images: AnyArray) -> torch.Tensor:
    """Copy (..., H, W, C) images to a (..., C, H, W) tensor of the module's type and device."""
    return _first_weight(module).new_tensor(images).movedim(-1, -3).contiguous()


def pick_scores(output: Any, key: int | str | None) -> torch.Tensor:
    """The class scores in whatever a module returns: at `key`, or with None the only candidate."""
    if isinstance(output, torch.Tensor):
        if key is not None:
            raise ConversionError(f"The module returns one tensor, so it has no output {key!r}.")
        return output
    if key is not None:
        try:
            return output[key]
        except (LookupError, TypeError):
            raise ConversionError(
                f"The module returns a {type(output).__name__}, which has no output {key!r}."
            ) from None
    if hasattr(output, "logits"):
        return output.logits
    if not isinstance(output, Mapping | Sequence):
        raise ConversionError(f"The module returns {type(output).__name__}, not class scores.")
    fields = dict(output) if isinstance(output, Mapping) else dict(enumerate(output))
    if "logits" in fields:
        return fields["logits"]
    tensors = {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}
    candidates = [tensor for tensor in tensors.values() if tensor.ndim == 2 or len(tensors) == 1]
    if len(candidates) != 1:
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        raise ConversionError(
            f"The module returns several tensors, {shapes}. Say which one holds the class scores "
            "with `output`."
        )
    return candidates[0]


class ScoresModule(nn.Module):
    """Wraps a module so that it returns only its class scores. See `pick_scores` for `output`."""

    def __init__(self, module: nn.Module, output: int | str | None = None) -> None:
        super().__init__()
        while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        self.module = getattr(module, "_orig_mod", module)  # the module under `torch.compile`
        self.output = output
        self.training = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return pick_scores(self.module(x), self.output)


class _RecordLastActivation(TorchFunctionMode):
    """Records the argument and the result of the last softmax or sigmoid."""

    last_call: tuple[torch.Tensor, torch.Tensor] | None = None

    def __torch_function__(
        self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("softmax", "sigmoid") and args:
            self.last_call = args[0], result
        return result


class LogitsModule(ScoresModule):
    """Wraps a module so that it returns the same (N, classes) logits as its converted form.

    As in `convert`, a final softmax or sigmoid is dropped, and one binary score z becomes (0, z).
    """

    def __init__(self, module: nn.Module, output: int | str | None, task: str | None) -> None:
        super().__init__(module, output)
        self.task = task

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with _RecordLastActivation() as recorder:
            scores = super().forward(x).reshape(len(x), -1)
        if self.task == "regression":
            return scores
        if recorder.last_call:
            logits, probabilities = recorder.last_call
            if torch.equal(probabilities.flatten(), scores.flatten()):
                scores = logits.reshape(scores.shape)
        is_binary = scores.shape[1] == 1 and self.task != "multilabel"
        return nn.functional.pad(scores, (1, 0)) if is_binary else scores
