"""Extremal perturbations (Fong, Patrick and Vedaldi, ICCV 2019)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxperturb.checks import (
    check_choice,
    check_count,
    check_ids,
    check_images,
    check_number,
    check_numbers,
)
from jaxperturb.engine.loop import run
from jaxperturb.engine.method import Method, State, Task, Terms
from jaxperturb.engine.presets import Presets, is_small, resolve
from jaxperturb.explain.explanation import Empty, Explanation, make_explanation
from jaxperturb.explain.odds_scale import OddsScale, against_fill, prefers_blank
from jaxperturb.explain.smooth_max import Lattice, area_error
from jaxperturb.model.classes import check_classes
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.heads import Head
from jaxperturb.ops.filters import blur_on_black, blur_within, min_max_scale, repeat
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.types import Progress

Game = Literal["preservation", "deletion", "both"]
Border = Literal["even", "published"]
MAX_AREAS = 64
_BLURS = {"even": blur_within, "published": blur_on_black}
_LEVELS, _MOMENTUM = 8, 0.9
# The area term grows any difference into a region, so it must not see that of rounding.
_ROUNDING = 1e-5

_PUBLISHED = {
    "area": 0.1,
    "steps": 800,
    "lr": 0.01,
    "area_weight": 300.0,
    "growth": 1.0035,
    "game": "preservation",
    "spacing": 7,
    "mask_sigma": 21.0,
    "blur_sigma": 20.0,
    "smooth": 0.0,
    "border": "published",
    "relative": False,
}


def presets(size: Sequence[int]) -> Presets:
    """The settings for images of this (H, W)."""
    scale = min(size[:2]) / 224
    spacing = min(max(1, round(7 * scale)), 24)
    default = _PUBLISHED | {
        "smooth": 0.04,
        "area": (0.1, 0.3),
        "steps": 50,
        "lr": 0.16,
        "growth": 1.0035**16,
        "spacing": spacing,
        "mask_sigma": 3.0 * spacing,
        "blur_sigma": 20 * scale,
        "border": "even",
        "relative": True,
    }
    if is_small(size):
        default |= {"game": "both", "area_weight": 30.0}
    return {"default": default, "published": _PUBLISHED}


class Params(NamedTuple):
    """The lattice's values, and the steps taken, which set the mirroring and the area's weight."""

    cells: Array
    step: Array


def _faded(pyramid: Array, mask: Array, shape: tuple[int, ...]) -> Array:
    """Each pixel from the (levels, H·W·C) pyramid, between the two levels at 7·mask."""
    place = lax.optimization_barrier(repeat(mask * (_LEVELS - 1), shape[2], 2).ravel())
    whole = jnp.floor(lax.stop_gradient(place))
    low = high = pyramid[-1]
    for level in range(_LEVELS - 1):
        low, high = (
            jnp.where(whole == level, pyramid[level + k], y) for k, y in enumerate((low, high))
        )
    return (low + (place - whole) * (high - low)).reshape(shape)


@pytree
class ExtremalPerturbation(Method):
    """A smooth mask of a set area, against blur. The fields default to the published ones.

    loss = −reward + area_weight·growth^step·mean((sort(mask) − r)²)

    The reward is the target's logit with the mask's region kept, minus it with the region
    blurred, or both. `task.data["area"]` is the share of ones in r.
    """

    lr: float = 0.01
    area_weight: float = 300.0
    growth: float = 1.0035
    game: Game = static(default="preservation")
    spacing: int = static(default=7)
    mask_sigma: float = static(default=21.0)
    blur_sigma: float = static(default=20.0)
    border: Border = static(default="published")
    relative: bool = static(default=False)

    per_image = ("lr", "area_weight", "growth")

    def check(self) -> None:
        for name in ("lr", "area_weight", "growth"):
            check_numbers(name, getattr(self, name))
        check_choice("game", self.game, get_args(Game))
        check_choice("border", self.border, _BLURS)
        check_count("spacing", self.spacing, 1, 24)
        check_number("mask_sigma", self.mask_sigma, self.spacing, 8 * self.spacing)
        check_number("blur_sigma", self.blur_sigma, 0, 200)

    def lattice(self, task: Task) -> Lattice:
        height, width, _ = task.image.shape
        return Lattice((height, width), self.spacing, self.mask_sigma, self.border == "even")

    def init(self, *arguments: Any, area: Any = 0.1, **keywords: Any) -> State:
        keywords["data"] = {"area": area}
        return super().init(*arguments, **keywords)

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
        if task.probed is not None:
            blurred, blank, mirrored = task.probed
            fades = prefers_blank(task, blurred, blank) & self.relative
            scale = against_fill(task, jnp.where(fades, blank, blurred))
            colour = model.blank(image).reshape(1, -1)
            pyramid += (
                fades * jnp.linspace(1, 0, _LEVELS, dtype=image.dtype)[:, None] * (colour - pyramid)
            )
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

    def perturb(self, params: Params, task: Task, noise: None) -> Any:
        """The views, and the area's terms, which need the same costly mask."""
        lattice, step = self.lattice(task), lax.stop_gradient(params.step)
        spread = lattice.spread(params.cells)
        views = self._views(lattice.crop(spread), task)
        area = lattice.fraction_of_spread(task.data["area"], spread)
        error = area_error(spread, area, _ROUNDING * lattice.periodic)
        weighted = self.area_weight * self.growth**step * error
        return (
            jnp.where(task.data["mirrors"] & (step % 2 == 0), views[:, :, ::-1], views),
            weighted,
            error,
        )

    def loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        """Of one row of logits for each view."""
        logits = jnp.atleast_2d(logits)
        signs = {"preservation": [1.0], "deletion": [-1.0], "both": [1.0, -1.0]}[self.game]
        evidence = jax.vmap(task.head.evidence, (0, None))(logits, task.target)
        if task.head.needs_scale:
            evidence = jax.vmap(task.data["scale"].log_odds, (0, None))(logits, task)
        reward = (evidence * jnp.array(signs, logits.dtype)).sum()
        probability = task.head.value(logits[0], task.target)
        return -reward, {"reward": reward, "probability": probability, "area_error": jnp.float32(0)}

    def judge(
        self, model: Classifier, images: Any, tasks: Task, noise: None, keys: Array | None
    ) -> tuple[Array, Terms]:
        views, weighted, error = images
        loss, terms = super().judge(model, views, tasks, noise, keys)
        return loss + weighted, terms | {"area_error": error}

    def project(self, params: Params, task: Task) -> Params:
        return Params(jnp.clip(params.cells, 0, 1), params.step + 1)

    def optimizer(self) -> optax.GradientTransformation:
        """PyTorch's SGD with dampening, whose first step is the whole gradient."""

        def update(gradient: Params, state: Any, params: Any = None) -> Any:
            share = jnp.where(params.step == 0, 1, 1 - _MOMENTUM)
            mean = jax.tree.map(lambda old, new: old + share * (new - old), state, gradient)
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


@pytree
class _Saliency:
    sigma: float = static(default=0.0)
    border: Border = static(default="published")


@jax.jit
def _saliency_chunk(settings: _Saliency, regions: Array) -> Array:
    blur = _BLURS[settings.border]
    return jax.vmap(lambda own: min_max_scale(blur(own.sum(0), settings.sigma)))(regions)


def extremal_perturbation(
    model: Classifier,
    images: Any,
    targets: Any = None,
    *,
    area: float | Sequence[float] | None = None,
    steps: int | None = None,
    preset: str | None = None,
    lr: float | None = None,
    area_weight: float | None = None,
    growth: float | None = None,
    game: Game | None = None,
    spacing: int | None = None,
    mask_sigma: float | None = None,
    blur_sigma: float | None = None,
    smooth: float | None = None,
    border: Border | None = None,
    relative: bool | None = None,
    key: Array | int = 0,
    ids: Any = None,
    progress: Progress | None = None,
    chunk_size: int | None = None,
) -> Explanation:
    """Find the smooth region of a given area that does the most for the class.

    Settings left at None come from `preset`: "default" or "published". The arguments
    that are not listed are those of `optimize`.

    Args:
        area: A share of the image, or a list of them, which run together. With a list, `mask` is
            (N, areas, H, W), `perturbed` is for the largest, and `history` is their mean.
        lr: SGD's rate.
        area_weight, growth: The first weight of the area's term, and its factor for each step.
        game: "preservation", "deletion", or "both", which takes two passes a step.
        spacing, mask_sigma: The pixels between the mask's parameters, and how far each reaches.
        blur_sigma: The strongest blur, in pixels.
        smooth: The saliency is the sum of the regions, blurred by this share of the short side.
        border: "even" treats every place alike. "published" is TorchRay's, which favours corners.
        relative: Ask the model first. Fade to its mean colour where the blur keeps the class,
            and mirror the image only where that keeps it.
    """
    pixels = check_images(images, model.input_shape)
    count, size = len(pixels), pixels.shape[1:3]
    settings = resolve(
        presets(size),
        preset,
        area=area,
        steps=steps,
        lr=lr,
        area_weight=area_weight,
        growth=growth,
        game=game,
        spacing=spacing,
        mask_sigma=mask_sigma,
        blur_sigma=blur_sigma,
        smooth=smooth,
        border=border,
        relative=relative,
    )
    areas, steps = check_numbers("area", settings.pop("area"), 1e-4, 1), settings.pop("steps")
    smooth = check_number("smooth", settings.pop("smooth"), 0, 1)
    smoothing = _Saliency(smooth * min(size), settings["border"])
    check_count("The number of areas", areas.size, 1, MAX_AREAS)
    method = ExtremalPerturbation(**settings)
    method.check()

    # One row for each image and area.
    rows = np.arange(count).repeat(areas.size)
    method = method.with_rows(count, rows)
    if targets is not None:
        classes = model.class_count(pixels.shape[1:]), model.class_names
        targets = check_classes("targets", targets, count, *classes)[rows]
    data = {"area": np.tile(np.float32(areas), count)}
    options: dict[str, Any] = {
        "key": key,
        "progress": progress,
        "chunk_size": chunk_size,
        "data": data,
    }
    found = run(
        model,
        method,
        pixels[rows],
        targets,
        steps=steps,
        ids=check_ids(ids, count)[rows],
        **options,
    )
    found = jax.tree.map(lambda a: np.asarray(a).reshape(count, areas.size, *a.shape[1:]), found)

    regions = found.params["region"]
    masks = 1 - regions if method.game == "deletion" else regions
    empty = found.params["empty"].min(1)
    saliency = map_chunks(_saliency_chunk, smoothing, regions, model.capacity(pixels.shape[1:]))
    maps = {
        "mask": masks if areas.ndim else masks[:, 0],
        "saliency": saliency * (empty == Empty.NO)[:, None, None],
        "empty": empty,
        "perturbed": found.params["perturbed"][:, areas.argmax()],
    }
    history = {name: terms.mean(1) for name, terms in found.history.items()}
    return make_explanation(
        maps, found.targets[:, 0], found.logits[:, 0], history, model.head(pixels.shape[1:])
    )
