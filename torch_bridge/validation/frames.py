"""Checking WaveletX and ShearletX against their PyTorch reference, on the same noise."""

from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np
import torch
from torch import nn

from jaxperturb import Classifier, ShearletMask, WaveletMask
from jaxperturb.types import PyTree
from torch_bridge import reference
from torch_bridge.conversion.modules import pixels_for
from torch_bridge.report import Check, Results
from torch_bridge.validation.explanations import record, step_checks


def reference_settings(method: WaveletMask | ShearletMask) -> PyTree:
    """Those of the method's fields that the reference takes."""
    names = "l1", "spatial", "lr", "objective", "levels", "scales"
    return {name: value for name, value in vars(method).items() if name in names}


def replay_frame_mask(
    method: WaveletMask | ShearletMask,
    model: Classifier,
    module: nn.Module,
    images: np.ndarray,
    *,
    steps: int,
    samples: int,
) -> tuple[Results, Results]:
    """Like `replay_mask_method`, for a mask on coefficients. It also gives "perturbed"."""
    shape = (len(images), *method.mask_shape(images.shape[1:]))
    starts = np.random.default_rng(0).uniform(0.6, 0.95, shape).astype(np.float32)
    ours, targets, noise = jax.device_get(record(method, model, images, starts, steps, samples))
    pixels = pixels_for(module, images)
    result = reference.frame_mask(
        module,
        pixels,
        torch.tensor(targets, device=pixels.device).long(),
        steps=steps,
        noise_samples=samples,
        mask_init=pixels.new_tensor(starts).flatten(1),
        draws=pixels.new_tensor(noise.draws),
        **reference_settings(method),
    )
    theirs = result.history | {
        "gradient": result.gradient.view(shape),
        "mask": result.mask.view(shape),
        "perturbed": result.saliency.movedim(1, 3),
    }
    return ours, {name: tensor.cpu().numpy() for name, tensor in theirs.items()}


def frame_checks(
    model: Classifier, module: nn.Module, images: np.ndarray, tolerance: float
) -> Iterator[Check]:
    """Check one step of each method. `tolerance` is for the gradients."""
    methods: dict[str, WaveletMask | ShearletMask] = {
        "wavelet-mask": WaveletMask(levels=2),
        "shearlet-mask": ShearletMask(scales=2),
    }
    for name, method in methods.items():
        # With the log objective and light penalties, the network dominates the gradient.
        method = replace(method, objective="log", l1=1e-4, spatial=1e-4)
        ours, theirs = replay_frame_mask(method, model.frozen(), module, images, steps=1, samples=1)
        yield from step_checks(name, ours, theirs, method.lr, tolerance)
