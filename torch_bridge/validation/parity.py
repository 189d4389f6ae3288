"""`compare`: evidence that a Classifier is the same function as a PyTorch module."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import numpy as np
import torch
from torch import nn

from jaxperturb import Classifier
from jaxperturb.checks import check_images
from jaxperturb.io.images import sample_images
from jaxperturb.model.graph import Graph
from jaxperturb.types import Images
from torch_bridge.conversion.modules import LogitsModule, evaluating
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
from torch_bridge.validation.noisy import distribution_checks
from torch_bridge.validation.passes import Pass, jax_pass, torch_pass

# For logits and layer outputs, as a fraction of their largest entry.
TOLERANCE = 1e-4
# For what a method computes from those, such as a loss or a saliency map.
METHOD_TOLERANCE = 10 * TOLERANCE
# For the relative L2 error of a gradient, unless rounding alone makes more.
GRADIENT_TOLERANCE = 1e-3
# The std of the noise on the pixels that shows what rounding does to PyTorch's own gradient.
_ROUNDING_NOISE = 2e-6
# The strength of the noise that breaks ties between pixels: about one 8-bit level.
_DITHER = 4e-3
# For a search that rounds: the tolerances of its logits, and of 1 − cos of its input gradient.
_SEARCH_TOLERANCES = {"tf32": (0.02, 0.05), "bfloat16": (0.15, 0.4)}
_DEFAULT_IMAGE_COUNT = 3


@dataclass(frozen=True)
class Parity:
    """The result of `compare`. It is true if every check passed, and `print` shows a table.

    `parity["logits"]` is the check of that name, with its `error`, `tolerance` and `ok`.

    Attributes:
        checks: The errors of the logits, the top-1 class and the input gradient, for the model
            and for its frozen form, and the worst error of any layer.
        layers: The error of each named layer's output, in running order.
        first_departure: The name of the layer where the two first differ. It is None if they
            agree, or if the layer cannot be told.
        spread: How much the logits differ between the images, as a fraction of the largest logit.
            If it is near 0, the model ignores its input, and agreement says little.
        is_undecided: Whether the gradients differ, but rounding moves PyTorch's own as much. The
            comparison then fails without showing a fault.

    Example:
        Changing the module after the conversion makes the comparison fail at that layer.

        >>> import torch, torch_bridge as tb
        >>> module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 5))
        >>> model = tb.convert(module, (8, 8, 1))
        >>> module[1].bias.data += 1
        >>> parity = tb.compare(module, model)
        >>> parity
        Parity(3 of 7 checks failed: logits, frozen logits, worst of 2 layers; first_departure='1')
        >>> parity.ok, parity["input gradient"].ok
        (False, True)
    """

    checks: tuple[Check, ...]
    layers: tuple[Check, ...]
    first_departure: str | None
    spread: float
    is_undecided: bool = False

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return all(check.ok for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, name: str) -> Check:
        return {check.name: check for check in self.checks}[name]

    @property
    def remarks(self) -> list[str]:
        """The sentences that are printed below the table, to explain a failure."""
        if self.is_undecided:
            return [
                "No verdict on the gradient: PyTorch's own changes as much when the pixels move by "
                f"{_ROUNDING_NOISE:g}. The model has ties or steps on these images."
            ]
        if self.first_departure:
            return [f"The first layer that departs is {self.first_departure!r}."]
        return []

    def __str__(self) -> str:
        return "\n".join([table(self.checks), *self.remarks])

    def __repr__(self) -> str:
        failed = [check.name for check in self.checks if not check.ok]
        if not failed:
            errors = [
                f"{check.name} {check.error:.1e}"
                for check in self.checks
                if check.name in ("logits", "input gradient")
            ]
            return f"Parity(all {len(self.checks)} checks passed; errors: {', '.join(errors)})"
        summary = f"{len(failed)} of {len(self.checks)} checks failed: {', '.join(failed[:3])}"
        if len(failed) > 3:
            summary += ", ..."
        if self.is_undecided:
            summary += "; is_undecided=True"
        if self.first_departure:
            summary += f"; first_departure={self.first_departure!r}"
        return f"Parity({summary})"


@contextmanager
def exact(module: nn.Module) -> Iterator[None]:
    """Run a block in eval mode, with gradients on, and without TF32 in either framework."""
    with (
        full_float32(),
        evaluating(module),
        torch.enable_grad(),
        jax.default_matmul_precision("highest"),
    ):
        yield


def pixel_module(
    module: nn.Module, model: Classifier, output: int | str | None = None
) -> nn.Module:
    """Wrap `module` so that, like `model`, it takes pixels in [0, 1] and returns logits."""
    # Without an input shape the model cannot tell its head. A single score then counts as binary.
    task = model.head().task if model.input_shape else None
    return Normalized(LogitsModule(module, output, task), model.mean, model.std)


def without_ties(pixels: np.ndarray) -> np.ndarray:
    """Mix a little noise into the images, so that no two pixels are equal.

    The flat areas of a photograph tie in every max-pool, where rounding would decide which pixel
    gets the gradient.
    """
    noise = np.random.default_rng(2).random(pixels.shape, np.float32)
    return pixels + np.float32(_DITHER) * (noise - pixels)


def _rounding_errors(module: nn.Module, pixels: np.ndarray, expected: Pass) -> list[float]:
    """Return how far PyTorch's own gradient of each image moves when the pixels barely change."""
    noise = _ROUNDING_NOISE * np.random.default_rng(1).standard_normal(pixels.shape, np.float32)
    return image_errors(torch_pass(module, pixels + noise).input_gradient, expected.input_gradient)


def _top1_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the fraction of images with another top class, unless PyTorch has the two tied."""
    if actual.shape != expected.shape:
        return 1.0
    shortfall = expected.max(1) - expected[np.arange(len(expected)), actual.argmax(1)]
    return float(np.mean(shortfall > TOLERANCE * np.abs(expected).max()))


def _output_checks(
    prefix: str, passes: Sequence[Pass], expected: Pass, gradient_tolerance: float
) -> list[Check]:
    """Check the logits, top class and input gradient of passes that together cover the batch."""
    logits = np.concatenate([part.logits for part in passes])
    gradient = np.concatenate([part.input_gradient for part in passes])
    gradient_error = typical_error(gradient, expected.input_gradient)
    return [
        Check(f"{prefix}logits", largest_error(logits, expected.logits), TOLERANCE),
        Check(f"{prefix}top-1", _top1_error(logits, expected.logits), 0),
        Check(f"{prefix}input gradient", gradient_error, gradient_tolerance),
    ]


def _search_checks(form: Classifier, pixels: np.ndarray, expected: Pass) -> list[Check]:
    """Check the form that searches run on, if it rounds. Its gradient need only point the way."""
    ours = jax_pass(form, pixels)
    flat_ours, flat_theirs = (p.input_gradient.reshape(len(pixels), -1) for p in (ours, expected))
    lengths = np.linalg.norm(flat_ours, axis=1) * np.linalg.norm(flat_theirs, axis=1)
    cosines = (flat_ours * flat_theirs).sum(1) / np.where(lengths > 0, lengths, 1)
    # Where PyTorch has no gradient, there is no direction to miss.
    direction_error = float(np.median(np.where(flat_theirs.any(1), 1 - cosines, 0)))
    logit_error = largest_error(ours.logits, expected.logits)
    logit_tolerance, direction_tolerance = _SEARCH_TOLERANCES[str(form.precision)]
    return [
        Check(f"{form.precision} search: logits", logit_error, logit_tolerance),
        Check(
            f"{form.precision} search: 1 − cos of gradient", direction_error, direction_tolerance
        ),
    ]


def _layer_checks(ours: Pass, theirs: Pass) -> list[Check]:
    return [
        Check(name, largest_error(ours.layer_outputs[name], output), TOLERANCE)
        for name, output in theirs.layer_outputs.items()
    ]


def _first_failure(checks: Sequence[Check]) -> str | None:
    return next((check.name for check in checks if not check.ok), None)


def _find_faulty_layer(
    model: Classifier, module: nn.Module, image: np.ndarray, gradient_tolerance: float
) -> str | None:
    """Return the first layer whose output differs, or else the last that spoils the gradient."""
    layers = model.layers()
    ours = jax_pass(model, image, layers, layer_gradients=True)
    theirs = torch_pass(module, image, layers)
    if wrong_output := _first_failure(_layer_checks(ours, theirs)):
        return wrong_output

    # Going backward, the fault lies in the last layer that still receives the right gradient.
    node_of = {layer.name: layer.node for layer in layers}
    suspect = None
    for name in reversed(theirs.layer_outputs):
        if name not in theirs.layer_gradients:
            continue
        # Of nested modules that return the same value, the innermost is named.
        is_inside_suspect = suspect is not None and node_of[name] == node_of[suspect]
        if not is_inside_suspect:
            error = typical_error(ours.layer_gradients[name], theirs.layer_gradients[name])
            if not error <= gradient_tolerance:  # also if it is NaN
                return suspect
        suspect = name
    input_error = typical_error(ours.input_gradient, theirs.input_gradient)
    return suspect if input_error > gradient_tolerance else None


def compare(
    module: nn.Module,
    model: Classifier,
    images: Images | None = None,
    *,
    output: int | str | None = None,
) -> Parity:
    """Run `module` and `model` on the same images, forward and backward, and report the errors.

    Logits and layers must agree to 1e-4 of their largest entry. Input gradients must agree to 1e-3,
    or to twice the most that PyTorch's own gradient changes when the pixels move by 2e-6, whichever
    is more: in a deep ReLU network, rounding alone flips some units. The tolerance never exceeds
    2.5%. The images get noise of one 8-bit level first, so that no two pixels tie.

    All that is in full float32. If the model's searches round, as on a GPU, the program that they
    run is checked too, more loosely. Of a module that draws noise, only the mean and the spread of
    its logits are compared, over 256 draws.

    Args:
        module: The module that was given to `convert`. It gets the images after `model`'s
            normalisation, and is left as it was.
        model: Its conversion, or any Classifier that should be the same function.
        images: (N, H, W, C) pixels in [0, 1]. None takes three noisy crops of a photograph.
        output: The index or key of the class scores, as given to `convert`. None finds them.

    Returns:
        A Parity, which is true if the two agree. Print it for a table of the errors.

    Example:
        >>> import torch, torch_bridge as tb
        >>> module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 5))
        >>> parity = tb.compare(module, tb.convert(module, (8, 8, 1)))
        >>> parity.ok, parity["logits"].error < 1e-5
        (True, True)
    """
    if images is None:
        images = sample_images(model.input_shape, _DEFAULT_IMAGE_COUNT)
    pixels = without_ties(check_images(images, model.input_shape))
    first_image = pixels[:1]
    torch_model = pixel_module(module, model, output)
    is_converted = isinstance(model.function, Graph)
    if is_converted and model.stochastic:
        with exact(module):
            checks = distribution_checks(torch_model, model, pixels[0])
        return Parity(tuple(checks), (), None, np.inf, False)
    layers = model.layers() if is_converted else ()
    rounds = model.search_precision != "float32"
    search_form = model.for_search(long_job=True) if rounds else None
    model = model.with_precision("float32")

    with exact(module):
        expected = torch_pass(torch_model, pixels)
        rounding = _rounding_errors(torch_model, pixels, expected)
        gradient_tolerance = float(
            np.clip(2 * max(rounding), GRADIENT_TOLERANCE, LOOSEST_GRADIENT_TOLERANCE)
        )

        # One program serves all images, one at a time. Only the first image's layers are kept.
        passes = [jax_pass(model, first_image, layers)]
        for image in pixels[1:]:
            passes.append(jax_pass(model, image[None], layers)._replace(layer_outputs={}))
        checks = _output_checks("", passes, expected, gradient_tolerance)
        if is_converted:
            frozen_pass = jax_pass(model.frozen(), pixels)
            checks += _output_checks("frozen ", [frozen_pass], expected, gradient_tolerance)
        layer_checks = _layer_checks(passes[0], torch_pass(torch_model, first_image, layers))
        if layer_checks:
            worst = float(np.max([check.error for check in layer_checks]))
            checks.append(Check(f"worst of {len(layer_checks)} layers", worst, TOLERANCE))

        failed = [check for check in checks if not check.ok]
        within_rounding = 2 * float(np.median(rounding))
        is_undecided = bool(failed) and all(
            "gradient" in check.name and check.error <= within_rounding for check in failed
        )
        departure = _first_failure(layer_checks)
        if failed and layers and not departure and not is_undecided:
            # The layers' outputs agree, so the fault is in a gradient or in the frozen form.
            suspect = model
            if all(check.name.startswith("frozen") for check in failed):
                suspect = model.frozen(layers=[layer.name for layer in layers])
            departure = _find_faulty_layer(suspect, torch_model, first_image, gradient_tolerance)
        if search_form:
            checks += _search_checks(search_form, pixels, expected)

    spread = largest_error(expected.logits, np.roll(expected.logits, 1, 0))
    return Parity(tuple(checks), tuple(layer_checks), departure, spread, is_undecided)
