"""ShearletX (Kolek, Windesheim, Andrade-Loarca, Kutyniok and Levie, CVPR 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from jax import Array

from jaxperturb.engine.declaration import Presets, declare
from jaxperturb.engine.settings import EachImage, PerImage, Range, Samples, Settings, Steps
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.frame_mask import FrameMask
from jaxperturb.explain.mask_method import (
    PUBLISHED_SCHEDULE,
    PUBLISHED_SIDE,
    Beta2,
    Decay,
    Jitter,
    MaskInit,
    Objective,
)
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.frames import Frame
from jaxperturb.ops.shearlets import MOST_SCALES, Shearlets
from jaxperturb.pytrees import per_image, pytree, static
from jaxperturb.types import Classes, Ids, Images, Key, Progress


@pytree
class ShearletMask(FrameMask):
    """ShearletX at the pure level. All colours share the noise, with each grey band's statistics.

    The fields are settings of `shearlet_mask`, which documents them. They default to the published
    values. Use `init`, `draw` and `step` on one image, under your own `jit`, `vmap` or `grad`.

    Example:
        >>> import jax
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> image = np.random.default_rng(0).random((8, 8, 3), np.float32)
        >>> method = jp.ShearletMask(scales=1)
        >>> state = method.init(model, image)
        >>> state, terms = method.step(model, state, method.draw(state, jax.random.key(0)))
        >>> float(terms["l1"])
        1.0
    """

    l1: float = per_image(default=1.0)
    spatial: float = per_image(default=2.0)
    scales: int = static(default=4)

    def frame(self, image_shape: Sequence[int]) -> Frame:
        return Shearlets((image_shape[0], image_shape[1]), self.scales)

    def noise_colours(self, channels: int) -> int:
        return 1

    def noise_statistics(self, frame: Frame, coefficients: Array) -> tuple[Array, Array]:
        grey = coefficients.mean(0, keepdims=True)
        return grey.mean((2, 3), keepdims=True), grey.std((2, 3), keepdims=True)


def presets(size: Sequence[int]) -> Presets:
    """How each preset differs from the signature of `shearlet_mask`, for images of this (H, W)."""
    scales = min(4, max(1, min(size).bit_length() - 3))
    default: Settings = {"scales": scales, "jitter": round(4 * min(size) / PUBLISHED_SIDE)}
    published = ShearletMask.defaults() | PUBLISHED_SCHEDULE | {"scales": scales}
    return {"default": default, "published": published}


@declare(presets=presets)
def shearlet_mask(
    model: Classifier,
    images: Images,
    targets: Classes | None = None,
    *,
    preset: str | None = None,
    steps: Steps = 50,
    noise_samples: Samples = 1,
    mask_init: Annotated[MaskInit, EachImage(rank=3)] = 0.5,
    beta2: Beta2 = 0.9,
    decay: Decay = 1.0,
    objective: Objective = "log",
    lr: PerImage = 0.15,
    l1: PerImage = 10.0,
    spatial: PerImage = 40.0,
    noise_scale: Annotated[float, Range(0)] = 1.0,
    scales: Annotated[int, Range(1, MOST_SCALES)] | None = None,
    jitter: Jitter | None = None,
    relative: bool = True,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Explanation:
    """Find the fewest shearlet coefficients that hold the class when all others turn to noise.

    This is ShearletX (Kolek et al., CVPR 2023). Shearlets follow edges, so the mask can keep fine
    detail and hardly draws any of its own. A setting whose default is None follows the size of the
    images. A `PerImage` setting may have one value for each image.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        targets: Class indices or names, one or one for each image. By default the predictions.
        preset: "default" or "published". A setting that you give overrides it.
        steps: The number of updates.
        noise_samples: The draws of noise that each step averages over.
        mask_init: The first mask: "ones", "zeros", a number, one mask, or one for each image.
        beta2: Adam's decay of its squared gradients.
        decay: The fraction of the learning rate that is gone by the last step.
        objective: "probability" as published, or "log", which still has a gradient where the
            model is sure.
        lr: The learning rate.
        l1: The weight of the mask's size.
        spatial: The weight of the masked image's brightness, which turns the background black.
        noise_scale: The width of the noise, as a fraction of the published one.
        scales: The transform's octaves. 4 have 49 bands.
        jitter: The masked image moves by up to this many pixels before the model sees it.
        relative: Where the noise alone still has the class, count only what the image adds to it.
        key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the steps that are done and the steps in all, over all images.
        chunk_size: The images that run together. By default chosen for the model and device.

    Returns:
        The explanation as `perturbed`: the image that the kept coefficients make, scaled to a
        maximum of 1. `saliency` shows where it has detail. `mask` is (N, bands, H, W), with the
        bands of `Shearlets`.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
        >>> jp.shearlet_mask(model, images, steps=5).mask.shape
        (2, 9, 8, 8)
    """
    method, options = ShearletMask.from_arguments(locals())
    return method.explain(**options)
