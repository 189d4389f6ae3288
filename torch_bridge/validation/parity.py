"""`compare`: evidence that a Classifier is the same function as a PyTorch module."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor, nn

from jaxperturb import Classifier
from jaxperturb.checks import check_images
from jaxperturb.io.images import sample_images
from jaxperturb.model.graph import Graph, Layer
from jaxperturb.model.layers import public_axes, public_shape
from jaxperturb.runtime.compilation import compile_for
from torch_bridge.conversion.modules import Logits, evaluating, pixels_for
from torch_bridge.conversion.precision import full_float32
from torch_bridge.reference import Normalized
from torch_bridge.report import (
    LOOSEST_GRADIENT_TOLERANCE,
    Check,
    image_errors,
    largest_error,
    table,
    typical_error,
)

TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-3
# How far the images are moved to see what rounding does to PyTorch's own gradient.
_TREMBLE = 2e-6
# The noise that breaks ties, at about one 8-bit level.
_DITHER = 4e-3


@dataclass(frozen=True)
class Parity:
    """What `compare` found. It is true if every check passed, and prints as a table.

    Attributes:
        checks: Logits, top-1 and input gradient, for the plain and the frozen form.
        layers: The error of each named layer's output, in running order.
        first_departure: The layer where the two first differ, if they do and it can be told.
        spread: How much the logits differ between the images, over the largest logit. Near 0,
            agreement says little.
        is_undecided: Whether the gradients differ, but PyTorch's own moves as much from rounding.
            The comparison then fails without showing a fault.
    """

    checks: tuple[Check, ...]
    layers: tuple[Check, ...]
    first_departure: str | None
    spread: float
    is_undecided: bool = False

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def remarks(self) -> list[str]:
        """What follows the table."""
        if self.is_undecided:
            return [
                "No verdict on the gradient: PyTorch's own changes as much when the pixels move by "
                f"{_TREMBLE:g}. The model has ties or steps on these images."
            ]
        place = self.first_departure
        return [f"The first layer that departs is {place!r}."] if place else []

    def __str__(self) -> str:
        return "\n".join([table(self.checks), *self.remarks])

    def __getitem__(self, name: str) -> Check:
        return {check.name: check for check in self.checks}[name]


class _Pass(NamedTuple):
    """Logits and gradients of a batch. `outputs` and `gradients` are by layer."""

    logits: np.ndarray
    gradient: np.ndarray
    outputs: dict[str, np.ndarray]
    gradients: dict[str, np.ndarray]


@contextmanager
def exact(module: nn.Module) -> Iterator[None]:
    """Eval mode, gradients on, and no TF32 on either side."""
    with (
        full_float32(),
        evaluating(module),
        torch.enable_grad(),
        jax.default_matmul_precision("highest"),
    ):
        yield


def pixel_module(module: nn.Module, model: Classifier, output: int | str | None = None) -> Any:
    """`module` with the model's own interface: pixels in, logits out."""
    # Without a shape the head is known only by the module's output, where one score is binary.
    task = model.head().task if model.input_shape else None
    return Normalized(Logits(module, output, task), model.mean, model.std)


def without_ties(pixels: np.ndarray) -> np.ndarray:
    """A photograph's flat areas tie in every max-pool, and rounding picks the gradient's way."""
    noise = np.random.default_rng(2).random(pixels.shape, np.float32)
    return pixels + np.float32(_DITHER) * (noise - pixels)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def _direction(logits_shape: Sequence[int]) -> np.ndarray:
    """The gradients are those of one fixed, random mixture of all the logits."""
    return np.random.default_rng(0).standard_normal(logits_shape[-1], np.float32)


def _torch_pass(module: Any, images: np.ndarray, layers: Sequence[Layer] = ()) -> _Pass:
    """With `layers`, for one image: only then are PyTorch's shapes the recorded ones."""
    wanted, calls = {layer.name: layer for layer in layers}, Counter[str]()
    outputs, gradients = {}, {}

    def public(tensor: Tensor, layer: Layer) -> np.ndarray:
        axes = public_axes(layer, images.shape[1:3])
        rest = [axis for axis in range(tensor.ndim) if axis not in axes]
        return _array(tensor.permute([*rest, *axes])).reshape(1, *(layer.shape[a] for a in axes))

    def record(name: str, submodule: nn.Module, inputs: Any, output: Any) -> None:
        layer = wanted.get(f"{name}@{calls[name]}" if calls[name] else name)
        calls[name] += 1
        output = output[0] if isinstance(output, tuple | list) and output else output
        if layer and isinstance(output, Tensor) and output.shape == layer.shape:
            outputs[layer.name] = public(output, layer)
            if output.requires_grad:
                output.register_hook(lambda g: gradients.update({layer.name: public(g, layer)}))

    x = pixels_for(module, images)
    with ExitStack() as hooks:
        for name, submodule in module.module.module.named_modules() if layers else ():
            hooks.enter_context(submodule.register_forward_hook(partial(record, name)))
        logits = module(x.requires_grad_())
    if not logits.requires_grad:
        raise ValueError("The module has no gradient to compare. Does its forward use no_grad?")
    (gradient,) = torch.autograd.grad(
        (logits * logits.new_tensor(_direction(logits.shape))).sum(), x
    )
    return _Pass(_array(logits), _array(gradient.permute(0, 2, 3, 1)), outputs, gradients)


@jax.jit
def _jax_program(model: Classifier, image: Array, nudges: dict[str, Array | None]) -> tuple:
    def score(image: Array, nudges: Any) -> Any:
        key = jax.random.key(0)
        logits, outputs = (
            model.probe(image, nudges, key) if nudges else (model.apply(image, key), {})
        )
        return (logits * _direction(logits.shape)[None]).sum(), (logits, outputs)

    (gradient, gradients), (logits, outputs) = jax.grad(score, (0, 1), has_aux=True)(image, nudges)
    return logits, gradient, outputs, gradients


def _jax_pass(
    model: Classifier, images: np.ndarray, layers: Sequence[Layer] = (), gradients: bool = False
) -> _Pass:
    size = images.shape[1:3]
    nudges = {
        layer.name: np.zeros((len(images), *public_shape(layer, size)), np.float32)
        if gradients
        else None
        for layer in layers
    }
    program = compile_for(_jax_program, model, images, nudges, quick=bool(layers))
    return _Pass(*jax.device_get(program(model, images, nudges)))


def _top1_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The share of images with another class, where PyTorch does not find the two tied."""
    if actual.shape != expected.shape:
        return 1.0
    shortfall = expected.max(1) - expected[np.arange(len(expected)), actual.argmax(1)]
    return float(np.mean(shortfall > TOLERANCE * np.abs(expected).max()))


def _layer_checks(ours: _Pass, theirs: _Pass) -> list[Check]:
    return [
        Check(name, largest_error(ours.outputs[name], output), TOLERANCE)
        for name, output in theirs.outputs.items()
    ]


def _locate(model: Classifier, module: Any, image: np.ndarray, tolerance: float) -> str | None:
    """The first layer whose output departs, or else the last that spoils the gradient."""
    layers = model.layers()
    ours, theirs = _jax_pass(model, image, layers, True), _torch_pass(module, image, layers)
    if wrong := [check.name for check in _layer_checks(ours, theirs) if not check.ok]:
        return wrong[0]
    # Going backward, the fault lies in the last layer whose own gradient is still right.
    nodes, culprit = {layer.name: layer.node for layer in layers}, None
    for name in reversed([name for name in theirs.outputs if name in theirs.gradients]):
        if culprit and nodes[name] == nodes[culprit]:
            culprit = name  # the innermost module that returns this value
        elif typical_error(ours.gradients[name], theirs.gradients[name]) <= tolerance:
            culprit = name
        else:
            return culprit
    return culprit if typical_error(ours.gradient, theirs.gradient) > tolerance else None


def compare(
    module: nn.Module, model: Classifier, images: Any = None, *, output: int | str | None = None
) -> Parity:
    """Run `module` and `model` on the same images, forward and backward, and report the errors.

    Logits and layers must agree to 1e-4 of their largest entry. Input gradients must agree to 1e-3,
    or to twice the most that PyTorch's own gradient changes when the pixels move by 2e-6, whichever
    is more: in a deep ReLU network, rounding alone flips some units. The tolerance never exceeds
    2.5%. The images get noise of one 8-bit level first, so that no two pixels tie.

    Args:
        module: As given to `convert`. It gets the images after `model`'s normalisation.
        model: Its conversion, or any Classifier that should be the same function.
        images: (N, H, W, C). By default three noisy crops of a photograph.
        output: As given to `convert`.
    """
    images = sample_images(model.input_shape, 3) if images is None else images
    pixels = without_ties(check_images(images, model.input_shape))
    theirs, first = pixel_module(module, model, output), pixels[:1]
    layers = model.layers() if isinstance(model.function, Graph) else ()
    with exact(module):
        expected = _torch_pass(theirs, pixels)
        tremble = _TREMBLE * np.random.default_rng(1).standard_normal(pixels.shape, np.float32)
        rounding = image_errors(_torch_pass(theirs, pixels + tremble).gradient, expected.gradient)
        tolerance = float(
            np.clip(2 * max(rounding), GRADIENT_TOLERANCE, LOOSEST_GRADIENT_TOLERANCE)
        )

        # One image at a time, so that the layers of only one are ever kept.
        first_pass = _jax_pass(model, first, layers)
        rest = [_jax_pass(model, image[None], layers)[:2] for image in pixels[1:]]
        forms = {"": [np.concatenate(arrays) for arrays in zip(first_pass[:2], *rest, strict=True)]}
        if isinstance(model.function, Graph):
            forms["frozen "] = list(_jax_pass(model.frozen(), pixels)[:2])
        checks = [
            check
            for form, (logits, gradient) in forms.items()
            for check in (
                Check(f"{form}logits", largest_error(logits, expected.logits), TOLERANCE),
                Check(f"{form}top-1", _top1_error(logits, expected.logits), 0),
                Check(
                    f"{form}input gradient", typical_error(gradient, expected.gradient), tolerance
                ),
            )
        ]
        by_layer = _layer_checks(first_pass, _torch_pass(theirs, first, layers))
        if by_layer:
            worst = float(np.max([check.error for check in by_layer]))
            checks.append(Check(f"worst of {len(by_layer)} layers", worst, TOLERANCE))

        departure = next((check.name for check in by_layer if not check.ok), None)
        failed = [check.name for check in checks if not check.ok]
        noise = 2 * float(np.median(rounding))
        is_undecided = bool(failed) and all(
            "gradient" in check.name and check.error <= noise for check in checks if not check.ok
        )
        if failed and layers and not departure and not is_undecided:
            only_frozen = all(name.startswith("frozen") for name in failed)
            suspect = (
                model.frozen(layers=[layer.name for layer in layers]) if only_frozen else model
            )
            departure = _locate(suspect, theirs, first, tolerance)
    spread = largest_error(expected.logits, np.roll(expected.logits, 1, 0))
    return Parity(tuple(checks), tuple(by_layer), departure, spread, is_undecided)
