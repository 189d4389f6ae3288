"""The references follow one logit for each class, which a binary model does not have."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from jaxperturb import Classifier


def reading_evidence(module: nn.Module, model: Classifier) -> AbstractContextManager[Any]:
    """For a while the logits (0, z) are (−z, z), as Grad-CAM and extremal masks read them."""
    if model.head().task != "binary":
        return nullcontext()
    return module.register_forward_hook(lambda _, x, z: torch.stack([-z[:, 1], z[:, 1]], 1))
