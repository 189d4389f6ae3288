"""Running a method and its PyTorch reference on the same noise."""

from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

from jaxperturb import Classifier, MeaningfulPerturbation, PixelMask
from jaxperturb.explain.mask_method import MaskMethod
from torch_bridge import reference
from torch_bridge.modules import example_input

Results = dict[str, np.ndarray]


@partial(jax.jit, static_argnames=("steps", "samples"))
def _record(
    method: MaskMethod, model: Classifier, images: Any, starts: Any, steps: int, samples: int
) -> tuple[dict[str, Any], Any, Any]:
    """What the method finds, its targets, and the (steps, images, samples) noise that it drew."""

    def one_image(image: jax.Array, start: jax.Array, key: jax.Array) -> Any:
        def take_step(state: Any, key: jax.Array) -> Any:
            noise = method.draw(state, key, samples)
            moved, terms = method.step(model, state, noise)
            # Adam's running mean, with β1 = 0.9, gives away the gradient that it was fed.
            gradient = (moved.optimizer_state[0].mu - 0.9 * state.optimizer_state[0].mu) / 0.1
            return moved, (terms, gradient, noise)

        state = method.init(model, image, mask_init=start)
        state, (terms, gradients, noise) = jax.lax.scan(
            take_step, state, jax.random.split(key, steps)
        )
        final = method.finish(state.params, state.task)
        found = terms | {
            "gradient": gradients[-1],
            "mask": final["mask"],
            "saliency": final["saliency"],
        }
        return found, state.task.target, noise

    keys = jax.random.split(jax.random.key(0), len(images))
    return jax.vmap(one_image, out_axes=(0, 0, 1))(images, starts, keys)


def replay_mask_method(
    method: PixelMask | MeaningfulPerturbation,
    model: Classifier,
    module: nn.Module,
    images: np.ndarray,
    *,
    steps: int,
    samples: int,
    mask_init: float | None = None,
) -> tuple[Results, Results]:
    """Our history, last gradient, mask and saliency; and the reference's, on `module` of pixels.

    By default the masks start at random, away from the kinks where every term's gradient is 0.
    """
    shape = (len(images), *method.mask_shape(images.shape[1:]))
    random_start = np.random.default_rng(0).uniform(0.6, 0.95, shape)
    starts = np.full(shape, random_start if mask_init is None else mask_init, np.float32)
    ours, targets, noise = jax.device_get(_record(method, model, images, starts, steps, samples))

    like = example_input(module, (1, 1, 1))

    def pixels(array: np.ndarray | None) -> Any:
        return None if array is None else like.new_tensor(array).movedim(-1, -3)

    options: dict[str, Any] = vars(method) | {
        "steps": steps,
        "noise_samples": samples,
        "mask_init": like.new_tensor(starts),
        "offsets": None if noise.offset is None else torch.tensor(noise.offset),
    }
    problem = module, pixels(images), torch.tensor(targets, device=like.device).long()
    if isinstance(method, PixelMask):
        result = reference.pixel_mask(*problem, draws=pixels(noise.draws), **options)
    else:
        std = like.new_tensor(model.std).view(1, -1, 1, 1)
        result = reference.meaningful_perturbation(
            *problem, std=std, draws=pixels(noise.added), fill_draws=pixels(noise.fill), **options
        )
    theirs = result.history | {
        "gradient": result.gradient,
        "mask": result.mask,
        "saliency": result.saliency,
    }
    return ours, {name: tensor.cpu().numpy() for name, tensor in theirs.items()}
