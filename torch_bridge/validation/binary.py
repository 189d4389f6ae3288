"""Giving the references a logit for each class of a binary model, which has only one score."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from jaxperturb import Classifier


def _as_opposites(module: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    return torch.stack([-logits[:, 1], logits[:, 1]], 1)


def symmetric_logits(module: nn.Module, model: Classifier) -> AbstractContextManager[object]:
    """Make a binary `module` return (−z, z) in place of (0, z), inside a `with` block.

    That is how our Grad-CAM and extremal perturbations read a binary model, since a constant
    logit of 0 has no gradient. Any other model is left as it is.
    """
    if model.head().task != "binary":
        return nullcontext()
    return module.register_forward_hook(_as_opposites)
