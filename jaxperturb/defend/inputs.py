"""Defences that change the image before the model sees it.

None of them is robust, as Athalye, Carlini and Wagner showed (ICML 2018). They are here to be
attacked properly: gradients pass each rounding (BPDA), and are averaged over noise (EOT).
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from jaxperturb.checks import check_count, check_number
from jaxperturb.model.defender import Defender
from jaxperturb.ops.filters import shrink_and_pad
from jaxperturb.ops.jpeg import jpeg
from jaxperturb.ops.noise import normal, sample_keys
from jaxperturb.ops.nonsmooth import straight_through
from jaxperturb.pytrees import pytree, static

if TYPE_CHECKING:
    from jaxperturb.model.classifier import Classifier


class InputDefender(Defender):
    """The base of defences that only change the images. A subclass defines `transform`."""

    takes_image_keys = True

    def transform(self, images: Array, keys: Array | None) -> Array:
        """Return the (N, H, W, C) images for the model. A random defence gets a key for each."""
        raise NotImplementedError

    def apply(self, model: Classifier, images: Array, key: Array | None) -> Array:
        if key is None:
            return model.apply(self.transform(images, None))
        keys = key.ravel() if key.shape else sample_keys(key, jnp.arange(len(images)))
        own_keys, model_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        return model.apply(self.transform(images, own_keys), model_keys)


@pytree
class JPEG(InputDefender):
    """Compress each image as a JPEG file would (Dziugaite et al., 2016; Guo et al., 2018).

    It computes in floats what libjpeg does in integers, so its pixels are not quite a file's.

    Attributes:
        quality: From 1 to 100.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((1, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)
        >>> jp.JPEG(quality=50)(model)(images).argmax(1).tolist()
        [0]
    """

    quality: int = static(default=75)

    def __call__(self, model: Classifier) -> Classifier:
        check_count("quality", self.quality, 1, 100)
        return super().__call__(model)

    def transform(self, images: Array, keys: Array | None) -> Array:
        if images.shape[3] not in (1, 3):
            raise ValueError(f"JPEG takes 1 or 3 channels, not {images.shape[3]}.")
        return jpeg(images, self.quality)


@pytree
class BitDepth(InputDefender):
    """Round each value to fewer bits (Xu, Evans and Qi, 2018).

    Attributes:
        bits: From 1 to 8.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((1, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)
        >>> jp.BitDepth(bits=1)(model)(images).tolist()
        [[8.0, 0.0, 0.0]]
    """

    bits: int = static(default=3)

    def __call__(self, model: Classifier) -> Classifier:
        check_count("bits", self.bits, 1, 8)
        return super().__call__(model)

    def transform(self, images: Array, keys: Array | None) -> Array:
        steps = 2**self.bits - 1
        return straight_through(images, jnp.round(images * steps) / steps)


@pytree
class GaussianNoise(InputDefender):
    """Add fresh Gaussian noise in every pass, and clip to [0, 1].

    Attributes:
        sigma: Its standard deviation, with pixels from 0 to 1.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((1, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)
        >>> jp.GaussianNoise(sigma=0.1)(model).stochastic
        True
    """

    sigma: float = 0.05

    is_random = True

    def __call__(self, model: Classifier) -> Classifier:
        check_number("sigma", self.sigma)
        return super().__call__(model)

    def transform(self, images: Array, keys: Array | None) -> Array:
        noise = jax.vmap(lambda key: normal(key, images.shape[1:]))(keys)
        return jnp.clip(images + jnp.float32(self.sigma) * noise, 0, 1)


@pytree
class ResizeAndPad(InputDefender):
    """Shrink to a random size in every pass, and pad with black at random (Xie et al., 2018).

    The paper enlarges the image instead, which a model of one input size cannot take.

    Attributes:
        least_scale: The smallest size, as a fraction of the image's.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((1, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)
        >>> jp.ResizeAndPad()(model)(images, key=1).argmax(1).tolist()
        [0]
    """

    least_scale: float = 0.9

    is_random = True

    def __call__(self, model: Classifier) -> Classifier:
        check_number("least_scale", self.least_scale, 0, 1)
        return super().__call__(model)

    def transform(self, images: Array, keys: Array | None) -> Array:
        assert keys is not None
        return jax.vmap(shrink_and_pad, (0, 0, None))(images, keys, self.least_scale)
