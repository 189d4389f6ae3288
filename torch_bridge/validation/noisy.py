"""Comparing a module that draws noise with its conversion. They can agree only in distribution."""

import numpy as np
import torch
from torch import nn

from jaxperturb import Classifier
from torch_bridge.conversion.modules import pixels_for
from torch_bridge.report import Check

_DRAWS, _BATCH = 256, 32
# In standard errors. Even among a thousand logits, chance all but never exceeds this.
_TOLERANCE = 6.5
_ROUNDING = 1e-4


def _largest_gap(ours: np.ndarray, theirs: np.ndarray, rounding: float) -> float:
    """The largest difference between the means of two columns, in standard errors."""
    error = np.sqrt((ours.var(0) + theirs.var(0)) / _DRAWS) + rounding
    return float(np.max(np.abs(ours.mean(0) - theirs.mean(0)) / error))


def distribution_checks(module: nn.Module, model: Classifier, image: np.ndarray) -> list[Check]:
    """Check the mean and the spread of each logit, over many draws on one (H, W, C) image."""
    copies = np.broadcast_to(image, (_DRAWS, *image.shape))
    batch = pixels_for(module, copies[:_BATCH].copy())
    with torch.no_grad(), torch.random.fork_rng([batch.device] if batch.is_cuda else []):
        torch.manual_seed(0)
        passes = [module(batch.clone()) for _ in range(_DRAWS // _BATCH)]
    ours, theirs = np.asarray(model(copies)), torch.cat(passes).float().cpu().numpy()
    rounding = _ROUNDING * float(np.abs(theirs).max())
    spreads = [np.abs(logits - logits.mean(0)) for logits in (ours, theirs)]
    return [
        Check("mean logits, in standard errors", _largest_gap(ours, theirs, rounding), _TOLERANCE),
        Check(
            "their spread, in standard errors",
            _largest_gap(spreads[0], spreads[1], rounding),
            _TOLERANCE,
        ),
    ]
