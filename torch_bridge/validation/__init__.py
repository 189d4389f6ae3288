"""Running each method beside its PyTorch reference."""

import numpy as np
from torch import nn

from jaxperturb import Classifier
from torch_bridge.report import Check
from torch_bridge.validation.attacks import attack_checks
from torch_bridge.validation.explanations import explanation_checks
from torch_bridge.validation.extremal import extremal_checks
from torch_bridge.validation.gabor import gabor_checks
from torch_bridge.validation.parity import exact, pixel_module, without_ties
from torch_bridge.validation.patches import patch_checks


def check_methods(
    module: nn.Module,
    model: Classifier,
    images: np.ndarray,
    gradient_tolerance: float,
    output: int | str | None = None,
) -> list[Check]:
    """Every method beside its reference. `gradient_tolerance` is the one that `compare` found.

    The references know only softmax classes, so both sides read any other outputs as those.
    """
    theirs = pixel_module(module, model, output)
    if model.class_count() == 1:
        theirs.register_forward_hook(lambda _, x, z: nn.functional.pad(z, (1, 0)))
    arguments = model.with_task("softmax"), theirs, without_ties(images), gradient_tolerance
    with exact(module):
        suites = explanation_checks, extremal_checks, attack_checks, patch_checks
        return [*(check for suite in suites for check in suite(*arguments)), *gabor_checks()]
