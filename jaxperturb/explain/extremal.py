"""Extremal perturbations (Fong, Patrick and Vedaldi, ICCV 2019)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxperturb.checks import check_count, check_ids, check_key, check_number
from jaxperturb.engine.declaration import Presets, declare
from jaxperturb.engine.fixed_steps import FixedStepMethod
from jaxperturb.engine.method import State, Terms
from jaxperturb.engine.settings import PerImage, Range, Samples, Settings, Steps
from jaxperturb.engine.task import Task
from jaxperturb.explain.explanation import Drawn, Empty, Explanation, make_explanation
from jaxperturb.explain.mask_method import PUBLISHED_SIDE, Game, Sigma, is_small
from jaxperturb.explain.odds_scale import OddsScale, against_fill, prefers_blank
from jaxperturb.explain.smooth_max import Lattice, area_error
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.heads import Head
from jaxperturb.model.inputs import pixels_for
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.filters import blur_on_black, blur_within, min_max_scale, repeat
from jaxperturb.pytrees import per_image, pytree, static
from jaxperturb.runtime.chunks import map_chunks, take_rows
from jaxperturb.types import Classes, Ids, Images, Key, Progress, PyTree

Border: TypeAlias = Literal["even", "published"]
Areas: TypeAlias = Annotated[float | Sequence[float], Range(1e-4, 1)]
MAX_AREAS = 64
_MAX_SPACING = 24
_BLURS = {"even": blur_within, "published": blur_on_black}
# The images in the pyramid, from the strongest blur to none.
_LEVELS = 8
_MOMENTUM = 0.9
# The area term grows any difference into a region, so it must not see that of rounding.
_ROUNDING = 1e-5


class Params(NamedTuple):
    """The lattice's values, and the steps taken, which set the mirroring and the area's weight."""

    cells: Array
    step: Array


def _faded(pyramid: Array, mask: Array, shape: tuple[int, ...]) -> Array:
    """Blend each pixel from the two levels of the (levels, H·W·C) pyramid that its mask picks."""
    place = materialize(repeat(mask * (_LEVELS - 1), shape[2], 2).ravel())
    lower_level = jnp.floor(lax.stop_gradient(place))
    lower = upper = pyramid[-1]
    for level in range(_LEVELS - 1):
        lower = jnp.where(lower_level == level, pyramid[level], lower)
        upper = jnp.where(lower_level == level, pyramid[level + 1], upper)
    return (lower + (place - lower_level) * (upper - lower)).reshape(shape)


@pytree
class ExtremalPerturbation(FixedStepMethod):
    """Extremal perturbations at the pure level: a smooth mask of a set area, against blur.

    loss = −reward + area_weight·growth^step·mean((sort(mask) − r)²)

    r is zeros and then ones, and the area is the fraction of ones. The reward is the target's
    logit with the mask's region kept, minus that logit with the region blurred, or both.

    The fields are settings of `extremal_perturbation`, which documents them. They default to the
    published values. Use `init` and `step` on one image, under your own `jit` or `vmap`.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
        >>> method = jp.ExtremalPerturbation(spacing=2, mask_sigma=2.0, blur_sigma=1.0)
        >>> state = method.init(model, images[0], area=0.25)
        >>> state.params.cells.shape
        (4, 4)
    """

    lr: float = per_image(default=0.01)
    area_weight: float = per_image(default=300.0)
    growth: float = per_image(default=1.0035)
    game: Game = static(default="preservation")
    spacing: int = static(default=7)
    mask_sigma: float = static(default=21.0)
    blur_sigma: float = static(default=20.0)
    border: Border = static(default="published")
    relative: bool = static(default=False)

    def lattice(self, task: Task) -> Lattice:
        height, width, _ = task.image.shape
        return Lattice((height, width), self.spacing, self.mask_sigma, self.border == "even")

    def init(
        self,
        model: Classifier,
        image: ArrayLike,
        target: ArrayLike | None = None,
        key: Array | None = None,
        data: PyTree = None,
        *,
        area: ArrayLike = 0.1,
    ) -> State:
        """Make the state before the first step.

        Args:
            model: The classifier.
            image: One (H, W, C) image of floats in [0, 1].
            target: A class index. By default the predicted class.
            key: A JAX key, for a stochastic model. By default that of seed 0.
            data: Not used.
            area: The fraction of the image that the region is to cover.

        Returns:
            The state to give to `step`.
        """
        return super().init(model, image, target, key, {"area": area})

    def has_probes(self, head: Head) -> bool:
        return self.relative or head.needs_scale

    def probes(self, model: Classifier, task: Task) -> Array:
        """The image fully blurred, blank, and mirrored."""
        image = task.image
        blurred = _BLURS[self.border](image, self.blur_sigma).clip(0, 1)
        return jnp.stack([blurred, model.blank(image), image[:, ::-1]])

    def prepare(self, model: Classifier, task: Task) -> Task:
        image, sigmas = task.image, np.linspace(self.blur_sigma, 0, _LEVELS)
        pyramid = jnp.stack([_BLURS[self.border](image, sigma).ravel() for sigma in sigmas])
        scale, mirrors = OddsScale(), jnp.bool(True)
        if task.probe_logits is not None:
            blurred, blank, mirrored = task.probe_logits
            fades = prefers_blank(task, blurred, blank) & self.relative
            scale = against_fill(task, jnp.where(fades, blank, blurred))
            colour = model.blank(image).reshape(1, -1)
            toward_blank = fades * jnp.linspace(1, 0, _LEVELS, dtype=image.dtype)[:, None]
            pyramid += toward_blank * (colour - pyramid)
            # A mirrored digit or letter is another class, or none.
            least = jnp.minimum(scale.log_odds(task.logits, task), 1) - 1
            mirrors = (scale.log_odds(mirrored, task) > least) | (not self.relative)
        prepared = {"pyramid": pyramid, "scale": scale, "mirrors": mirrors}
        return replace(task, data=task.data | prepared)

    def start(self, task: Task, key: Array) -> Params:
        return Params(jnp.ones(self.lattice(task).shape, jnp.float32), jnp.float32(0))

    def _views(self, mask: Array, task: Task) -> Array:
        """The image with the region kept, with it blurred, or both."""
        masks = {"preservation": [mask], "deletion": [1 - mask], "both": [mask, 1 - mask]}
        return jnp.stack(
            [_faded(task.data["pyramid"], m, task.image.shape) for m in masks[self.game]]
        )

    def perturb(self, params: Params, task: Task, noise: None) -> PyTree:
        """The views of the image. The area term comes too, as it needs the same costly mask."""
        lattice, step = self.lattice(task), lax.stop_gradient(params.step)
        spread = lattice.spread(params.cells)
        views = self._views(lattice.crop(spread), task)
        area = lattice.fraction_of_spread(task.data["area"], spread)
        error = area_error(spread, area, _ROUNDING if lattice.periodic else 0.0)
        weighted = self.area_weight * self.growth**step * error
        is_mirrored = task.data["mirrors"] & (step % 2 == 0)
        return jnp.where(is_mirrored, views[:, :, ::-1], views), weighted, error

    def sample_loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        """Minus the reward. `logits` has a row for each view."""
        logits = jnp.atleast_2d(logits)
        signs = {"preservation": [1.0], "deletion": [-1.0], "both": [1.0, -1.0]}[self.game]
        evidence = jax.vmap(task.head.evidence, (0, None))(logits, task.target)
        if task.head.needs_scale:
            evidence = jax.vmap(task.data["scale"].log_odds, (0, None))(logits, task)
        reward = (evidence * jnp.array(signs, logits.dtype)).sum()
        probability = task.head.value(logits[0], task.target)
        return -reward, {"reward": reward, "probability": probability, "area_error": jnp.float32(0)}

    def batch_loss(
        self, model: Classifier, images: PyTree, tasks: Task, noise: None, keys: Array | None
    ) -> tuple[Array, Terms]:
        views, weighted, error = images
        loss, terms = super().batch_loss(model, views, tasks, noise, keys)
        return loss + weighted, terms | {"area_error": error}

    def project(self, params: Params, task: Task) -> Params:
        return Params(jnp.clip(params.cells, 0, 1), params.step + 1)

    def optimizer(self) -> optax.GradientTransformation:
        """PyTorch's SGD with dampening, whose first step is the whole gradient."""

        # optax's momentum has no dampening, and would scale the first step down with it.
        def update(gradient: PyTree, mean: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
            new_weight = jnp.where(params.step == 0, 1, 1 - _MOMENTUM)
            mean = jax.tree.map(lambda old, new: old + new_weight * (new - old), mean, gradient)
            return jax.tree.map(lambda m: -self.lr * m, mean), mean

        return optax.GradientTransformation(optax.tree_utils.tree_zeros_like, update)

    def finish(self, params: Params, task: Task) -> dict[str, Array]:
        lattice = self.lattice(task)
        region = lattice.crop(lattice.spread(params.cells))
        return {
            "region": region,
            "perturbed": self._views(region, task)[0].clip(0, 1),
            "empty": task.data["scale"].why_empty(region),
        }

    def explain(
        self,
        model: Classifier,
        images: Images,
        targets: Classes | None,
        *,
        area: Areas,
        steps: int,
        smooth: float,
        key: Key,
        ids: Ids | None,
        progress: Progress | None,
        chunk_size: int | None,
    ) -> Explanation:
        """Find a region for each image and area. The function below documents the arguments."""
        pixels, key, areas = pixels_for(model, images), check_key(key), np.asarray(area, np.float32)
        count, ids = len(pixels), check_ids(ids, len(pixels))
        check_count("The number of areas", areas.size, 1, MAX_AREAS)
        method, tasks = self.tasks_for(model, pixels, targets, key, ids)

        rows = np.arange(count).repeat(areas.size)
        with_areas = replace(take_rows(tasks, rows), data={"area": np.tile(areas, count)})
        result = method.run_tasks(model, with_areas, steps, 1, key, ids[rows], progress, chunk_size)
        finished, history = jax.tree.map(
            lambda array: array.reshape(count, areas.size, *array.shape[1:]),
            (result.params, result.history),
        )

        regions, empty = finished["region"], finished["empty"].min(1)
        masks = 1 - regions if self.game == "deletion" else regions
        smoothing = _Smoothing(smooth * min(pixels.shape[1:3]), self.border)
        saliency = map_chunks(_saliency_chunk, smoothing, regions, model.capacity(pixels.shape[1:]))
        drawn = Drawn(
            mask=masks if areas.ndim else masks[:, 0],
            saliency=saliency * (empty == Empty.NO)[:, None, None],
            perturbed=finished["perturbed"][:, areas.argmax()],
            empty=empty,
        )
        mean_history = {name: terms.mean(1) for name, terms in history.items()}
        return make_explanation(model, pixels, drawn, tasks.target, tasks.logits, mean_history)


@pytree
class _Smoothing:
    sigma: float = static(default=0.0)
    border: Border = static(default="published")


@jax.jit
def _saliency_chunk(smoothing: _Smoothing, regions: Array) -> Array:
    """The blurred sum of each image's (areas, H, W) regions."""
    blur = _BLURS[smoothing.border]
    return jax.vmap(lambda areas: min_max_scale(blur(areas.sum(0), smoothing.sigma)))(regions)


def presets(size: Sequence[int]) -> Presets:
    """How each preset differs from the function's signature, for images of this (H, W)."""
    scale = min(size) / PUBLISHED_SIDE
    spacing = min(max(1, round(7 * scale)), _MAX_SPACING)
    default: Settings = {
        "game": "preservation",
        "area_weight": 300.0,
        "spacing": spacing,
        "mask_sigma": 3.0 * spacing,
        "blur_sigma": 20 * scale,
    }
    if is_small(size):
        default |= {"game": "both", "area_weight": 30.0}
    published = ExtremalPerturbation.defaults() | {"area": 0.1, "steps": 800, "smooth": 0.0}
    return {"default": default, "published": published}


@declare(presets=presets)
def extremal_perturbation(
    model: Classifier,
    images: Images,
    targets: Classes | None = None,
    *,
    preset: str | None = None,
    area: Areas = (0.1, 0.3),
    steps: Steps = 50,
    lr: PerImage = 0.16,
    area_weight: PerImage | None = None,
    growth: PerImage = 1.0035**16,
    game: Game | None = None,
    spacing: Annotated[int, Range(1, _MAX_SPACING)] | None = None,
    mask_sigma: Sigma | None = None,
    blur_sigma: Sigma | None = None,
    smooth: Annotated[float, Range(0, 1)] = 0.04,
    border: Border = "even",
    relative: bool = True,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
    chunk_size: Samples | None = None,
) -> Explanation:
    """Find the smooth region of a given area that does the most for the class.

    This is extremal perturbations (Fong, Patrick and Vedaldi, ICCV 2019). A setting whose default
    is None follows the size of the images. A `PerImage` setting may have one value for each image.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        targets: Class indices or names, one or one for each image. By default the predictions.
        preset: "default" or "published". A setting that you give overrides it.
        area: The fraction of the image that the region covers. Several areas run together.
        steps: The number of updates.
        lr: The learning rate.
        area_weight: The first weight of the term that holds the region to its area.
        growth: The factor on that weight for each step.
        game: "preservation" keeps a region that holds the class, and "deletion" removes one that
            loses it. "both" takes two passes a step.
        spacing: The pixels from one of the mask's parameters to the next.
        mask_sigma: How far each parameter reaches, in pixels: from 1 to 8 times the spacing.
        blur_sigma: σ of the fill's blur, in pixels.
        smooth: The saliency is the sum of the regions, blurred by this fraction of the short side.
        border: "even" treats every place alike. "published" is TorchRay's, which favours corners.
        relative: Fade to the model's mean colour where the blur keeps the class, and mirror the
            image only where that keeps it.
        key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the steps that are done and the steps in all, over all images.
        chunk_size: The images that run together. By default chosen for the model and device.

    Returns:
        The masks, the (N, H, W) saliency maps, the masked images, and the history. With a list of
        areas, `mask` is (N, areas, H, W), `perturbed` is for the largest, and `history` is their
        mean.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
        >>> jp.extremal_perturbation(model, images, area=[0.2, 0.5], steps=3).mask.shape
        (2, 2, 8, 8)
    """
    method, options = ExtremalPerturbation.from_arguments(locals())
    check_number("mask_sigma", method.mask_sigma, method.spacing, 8 * method.spacing)
    return method.explain(**options)
