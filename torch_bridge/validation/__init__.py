"""Checking a converted model against its module, and each method against its PyTorch reference."""

import numpy as np
from torch import Tensor, nn

from jaxperturb import Classifier
from torch_bridge.report import Check
from torch_bridge.validation.attacks import attack_checks
from torch_bridge.validation.explanations import explanation_checks
from torch_bridge.validation.extremal import extremal_checks
from torch_bridge.validation.frames import frame_checks
from torch_bridge.validation.gabor import gabor_checks
from torch_bridge.validation.parity import exact, pixel_module, without_ties
from torch_bridge.validation.patches import patch_checks


def _prepend_zero_logit(module: nn.Module, inputs: tuple[Tensor, ...], score: Tensor) -> Tensor:
    """A forward hook that turns a single score z into the logits (0, z)."""
    return nn.functional.pad(score, (1, 0))


def check_methods(
    module: nn.Module,
    model: Classifier,
    images: np.ndarray,
    gradient_tolerance: float,
    output: int | str | None = None,
) -> list[Check]:
    """Run every method and its PyTorch reference on the same images, and return the errors.

    The references know only softmax classes, so both sides read any other outputs as those.

    Args:
        module, model, output: As in `compare`.
        images: (N, H, W, C) floats in [0, 1].
        gradient_tolerance: The tolerance that `compare` chose for the input gradient.
    """
    torch_model = pixel_module(module, model, output)
    if model.class_count() == 1:
        torch_model.register_forward_hook(_prepend_zero_logit)
    softmax_model = model.with_task("softmax").with_precision("float32")
    images = without_ties(images)
    checks: list[Check] = []
    with exact(module):
        for suite in explanation_checks, frame_checks, extremal_checks, attack_checks, patch_checks:
            checks += suite(softmax_model, torch_model, images, gradient_tolerance)
        checks += gabor_checks()
    return checks
