"""Running a user's module as a classifier, without changing it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torch_bridge.errors import ConversionError


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for a while; afterwards each submodule is back in its own mode."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    try:
        if any(modes.values()):
            module.eval()
        yield
    finally:
        for submodule, training in modes.items():
            submodule.training = training


def example_input(module: nn.Module, input_shape: Sequence[int]) -> torch.Tensor:
    """One black image, of the type and on the device of the module's weights."""
    tensors = chain(module.parameters(), module.buffers())
    like = next((t for t in tensors if t.is_floating_point()), torch.empty(0))
    height, width, channels = input_shape
    return like.new_zeros(1, channels, height, width)


def pixels_for(module: nn.Module, images: Any) -> torch.Tensor:
    """(..., H, W, C) arrays as the module takes them."""
    return example_input(module, (1, 1, 1)).new_tensor(images).movedim(-1, -3).contiguous()


def _pick_scores(output: Any, key: int | str | None) -> torch.Tensor:
    if key is not None and isinstance(output, torch.Tensor):
        raise ConversionError(f"The module returns one tensor, so it has no output {key!r}.")
    if key is not None:
        try:
            return output[key]
        except (LookupError, TypeError):
            raise ConversionError(
                f"The module returns a {type(output).__name__}, which has no output {key!r}."
            ) from None
    if isinstance(output, torch.Tensor):
        return output
    if hasattr(output, "logits"):
        return output.logits
    if not isinstance(output, Mapping | Sequence):
        raise ConversionError(f"The module returns {type(output).__name__}, not class scores.")
    fields = dict(output) if isinstance(output, Mapping) else dict(enumerate(output))
    if "logits" in fields:
        return fields["logits"]
    tensors = {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}
    matrices = [value for value in tensors.values() if value.ndim == 2 or len(tensors) == 1]
    if len(matrices) != 1:
        shapes = {name: tuple(value.shape) for name, value in tensors.items()}
        raise ConversionError(
            f"The module returns several tensors, {shapes}. Say which one holds the class scores "
            "with output= (--output)."
        )
    return matrices[0]


class Scores(nn.Module):
    """The class scores of `module`, whatever container they come in."""

    def __init__(self, module: nn.Module, output: int | str | None = None) -> None:
        super().__init__()
        while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        self.module = getattr(module, "_orig_mod", module)  # the module under `torch.compile`
        self.output = output
        self.training = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _pick_scores(self.module(x), self.output)


class _WatchEnding(TorchFunctionMode):
    """Remembers the argument and the result of the last softmax or sigmoid."""

    last: tuple[torch.Tensor, torch.Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("softmax", "sigmoid") and args:
            self.last = args[0], result
        return result


class Logits(Scores):
    """PyTorch's side of what `convert` makes of the scores: (N, classes) logits."""

    def __init__(self, module: nn.Module, output: int | str | None, task: str | None) -> None:
        super().__init__(module, output)
        self.task = task

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with _WatchEnding() as watch:
            scores = super().forward(x).reshape(len(x), -1)
        if self.task == "regression":
            return scores
        if watch.last and torch.equal(watch.last[1].flatten(), scores.flatten()):
            scores = watch.last[0].reshape(scores.shape)
        return (
            nn.functional.pad(scores, (1, 0))
            if scores.shape[1] == 1 and self.task != "multilabel"
            else scores
        )
