"""What WaveletX and ShearletX share: a mask on an image's coefficients, and not on its pixels."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import jax
import jax.numpy as jnp
from jax import Array

from jaxperturb import losses
from jaxperturb.engine.method import Terms
from jaxperturb.engine.task import Task
from jaxperturb.explain.explanation import Drawn
from jaxperturb.explain.information import retained_information
from jaxperturb.explain.mask_method import MaskMethod
from jaxperturb.explain.pixel_mask import Noise
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.filters import gaussian_blur, min_max_scale
from jaxperturb.ops.frames import Frame
from jaxperturb.ops.noise import uniform
from jaxperturb.ops.nonsmooth import clamp
from jaxperturb.pytrees import per_image, pytree

# The saliency is blurred by this fraction of the short side.
_SALIENCY_BLUR = 0.02
# A step holds about this many arrays of the coefficients' size.
_COEFFICIENT_COPIES = 10


@pytree
class FrameMask(MaskMethod):
    """A mask m on the coefficients c of an image, against fresh noise v. S is the synthesis.

    z = clamp(S(m·c + (1 − m)·v)),   loss = (1 − p(z))² + l1·mean|m| + spatial·mean clamp(S(m·grey))

    One mask serves all colours. A subclass defines `frame` and `noise_statistics`.
    """

    spatial: float = per_image(default=0.0)
    noise_scale: float = 1.0

    def frame(self, image_shape: Sequence[int]) -> Frame:
        raise NotImplementedError

    def noise_statistics(self, frame: Frame, coefficients: Array) -> tuple[Array, Array]:
        """The noise's centre and half its width, which broadcast against the coefficients."""
        raise NotImplementedError

    def noise_colours(self, channels: int) -> int:
        """How many of an image's colours get their own draws."""
        return channels

    def mask_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.frame(image_shape).shape

    def image_copies(self, image_shape: tuple[int, ...]) -> int:
        return _COEFFICIENT_COPIES * prod(self.mask_shape(image_shape)) // prod(image_shape[:2])

    def has_noise(self) -> bool:
        return bool(self.noise_scale)

    def _with_coefficients(self, task: Task, filled_logits: Array | None = None) -> Task:
        frame = self.frame(task.image.shape)
        coefficients = frame.analyse(task.image)
        mean, std = self.noise_statistics(frame, coefficients)
        grey = coefficients.mean(0, keepdims=True)
        return self.with_scale(
            task, filled_logits, coefficients=coefficients, grey=grey, mean=mean, std=std
        )

    def probes(self, model: Classifier, task: Task) -> Array:
        """The image with every coefficient replaced, by one fixed draw of the noise."""
        nothing = jnp.zeros(self.mask_shape(task.image.shape), task.image.dtype)
        noise = self.sample(task, jax.random.key(0))
        return self.mix(nothing, self._with_coefficients(task), noise)[None]

    def prepare(self, model: Classifier, task: Task) -> Task:
        filled_logits = None if task.probe_logits is None else task.probe_logits[0]
        return self._with_coefficients(task, filled_logits)

    def sample(self, task: Task, key: Array) -> Noise:
        fill_key, offset_key = jax.random.split(key)
        shape = self.noise_colours(task.image.shape[2]), *self.mask_shape(task.image.shape)
        return Noise(uniform(fill_key, shape), self.sample_offset(offset_key))

    def mix(self, mask: Array, task: Task, noise: Noise | None) -> Array:
        if noise is None or noise.draws is None:
            raise ValueError("A step needs noise from draw.")
        data = task.data
        fill = data["mean"] + self.noise_scale * data["std"] * (2 * noise.draws - 1)
        mixed = self.frame(task.image.shape).blend(mask, data["coefficients"], fill)
        return clamp(self.jittered(mixed, noise.offset))

    def distortion(self, log_odds: Array, task: Task, preserves: bool) -> Array:
        if self.objective == "log":
            return self.log_distortion(log_odds, preserves)
        return jnp.square(int(preserves) - jax.nn.sigmoid(log_odds))

    def penalty(self, params: Array, task: Task) -> tuple[Array, Terms]:
        grey = task.data["grey"]
        kept = self.frame(task.image.shape).blend(params, grey, jnp.zeros_like(grey))
        l1, spatial = losses.l1(params), clamp(kept).mean()
        return self.l1 * l1 + self.spatial * spatial, {"l1": l1, "spatial": spatial}

    def finish(self, params: Array, task: Task) -> Drawn:
        frame, coefficients = self.frame(task.image.shape), task.data["coefficients"]
        kept = params[None] * coefficients
        picture = frame.synthesise(kept).clip(0, 1)
        picture /= jnp.where(picture.max() > 0, picture.max(), 1)
        # The low-pass says how bright a region is, and the rest where something was kept.
        is_detail = jnp.arange(params.size).reshape(1, *params.shape) >= prod(frame.group_shapes[0])
        details = jnp.abs(frame.synthesise(jnp.where(is_detail, kept, 0))).sum(2)
        saliency = min_max_scale(gaussian_blur(details, max(1, _SALIENCY_BLUR * min(frame.size))))
        drawn = self.drawn(params, saliency, picture, task)
        return drawn._replace(retained=retained_information(kept, coefficients))
