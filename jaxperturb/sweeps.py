"""`sweep`: any method over a grid of settings, seeds and images."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import jax
import numpy as np

from jaxperturb.attack.apgd import apgd
from jaxperturb.attack.fool import Fool, fool
from jaxperturb.attack.pgd import PGD, pgd
from jaxperturb.attack.robustness import Robustness
from jaxperturb.checks import check_count, check_ids, check_images, check_per_image
from jaxperturb.explain.extremal import ExtremalPerturbation, extremal_perturbation
from jaxperturb.explain.meaningful import MeaningfulPerturbation, meaningful_perturbation
from jaxperturb.explain.pixel_mask import PixelMask, pixel_mask
from jaxperturb.explain.scores import SCORES, Scores
from jaxperturb.model.classifier import Classifier
from jaxperturb.runtime.chunks import share_of, take_rows
from jaxperturb.runtime.devices import check_memory
from jaxperturb.types import Progress

MAX_CALLS = 10_000
# The settings that may differ within a batch. Their whole grid shares the device with the images.
_PER_IMAGE: dict[Callable, tuple[str, ...]] = {
    pixel_mask: PixelMask.per_image,
    meaningful_perturbation: MeaningfulPerturbation.per_image,
    extremal_perturbation: ExtremalPerturbation.per_image,
    pgd: ("eps", *PGD.per_image),
    apgd: ("eps",),
    fool: ("eps", *Fool.per_image),
}


@dataclass(frozen=True)
class Run:
    """One point of the grid with one seed. `result` is what the method returns, in NumPy."""

    settings: dict[str, Any]
    seed: int
    result: Any
    scores: Scores | None = None

    def columns(self) -> dict[str, np.ndarray]:
        """Whatever is one number for each image."""
        found = {k: v for k, v in vars(self.result).items() if getattr(v, "ndim", None) == 1}
        if isinstance(self.result, Robustness):
            radii = [f"{radius:.6g}" for radius in found.pop("eps")]
            for name in ("robust", "flipped"):
                rows = getattr(self.result, name)
                found |= {
                    f"{name}_at_{radius}": own for radius, own in zip(radii, rows, strict=True)
                }
        history = getattr(self.result, "history", {})
        found |= {f"last_{name}": terms[:, -1] for name, terms in history.items() if terms.size}
        return found | {name: getattr(self.scores, name) for name in SCORES if self.scores}


@dataclass(frozen=True)
class Sweep:
    """The runs in the grid's order, with the seeds changing fastest."""

    images: np.ndarray
    runs: list[Run]

    def table(self) -> list[dict[str, Any]]:
        """A row for each run and image, as `pandas.DataFrame` and `csv.DictWriter` take them."""
        rows = []
        for run in self.runs:
            # An attack's result has `steps` too, and a setting must keep its name.
            columns = {k + "_taken" * (k in run.settings): v for k, v in run.columns().items()}
            for image in range(len(self.images)):
                found = {name: values[image].item() for name, values in columns.items()}
                rows.append({"image": image, **run.settings, "seed": run.seed, **found})
        return rows


def _rows_of(classes: Any, count: int, rows: np.ndarray) -> np.ndarray:
    """Classes or values, one for all or one for each image; or another head's rows of labels."""
    if np.ndim(classes) == 2:
        return np.broadcast_to(classes, (count, np.shape(classes)[1]))[rows]
    return check_per_image("classes", np.array(classes, object), count)[rows]


def _points(
    method: Callable, grid: Mapping[str, Any], fixed: Mapping[str, Any], seeds: int
) -> list[dict]:
    known = set(inspect.signature(method).parameters) - {"key", "ids", "progress"}
    for name, values in grid.items():
        if name not in known or name in fixed:
            cause = "is both swept and fixed" if name in fixed else "is no setting to sweep"
            raise ValueError(f"{name} {cause} in {method.__name__}.")
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise ValueError(f"The grid takes a list of values for {name}, not {values!r}.")
    check_count(
        "The number of settings × seeds", prod(map(len, grid.values())) * seeds, 1, MAX_CALLS
    )
    lists = [values.tolist() if hasattr(values, "tolist") else values for values in grid.values()]
    return [dict(zip(grid, point, strict=True)) for point in product(*lists)]


def sweep(
    method: Callable[..., Any],
    model: Classifier,
    images: Any,
    classes: Any = None,
    *,
    grid: Mapping[str, Sequence[Any]],
    seeds: Sequence[int] = (0,),
    score: Callable[..., Scores] | None = None,
    ids: Any = None,
    progress: Progress | None = None,
    **fixed: Any,
) -> Sweep:
    """Run `method` for every combination of the grid's values, and every seed.

    Each run equals a separate call, up to rounding, and numeric settings share one compiled
    program. Weights, rates and radii run in one batch with the images.

    Args:
        method: Such as `pixel_mask`, `pgd` or `remove_patch`: a function with `key`, `ids` and
            `progress` whose result has a row for each image.
        classes: Its targets or labels.
        grid: The values of each setting, such as `{"l1": [1, 2, 4], "tv": [10, 100]}`.
        score: For explanations, `score_maps`, or a `functools.partial` of it.
        fixed: The method's other settings.
    """
    pixels, points = (
        check_images(images, model.input_shape),
        _points(method, grid, fixed, len(seeds)),
    )
    count, ids, per_image = len(pixels), check_ids(ids, len(pixels)), _PER_IMAGE.get(method, ())
    calls = len(points) * len(seeds)
    check_memory(f"A sweep of {calls:,} runs on {count:,} images", 2 * calls * pixels.nbytes)
    together = [name for name in grid if name in per_image and None not in list(grid[name])]
    groups: dict[str, list[int]] = defaultdict(list)
    for index, point in enumerate(points):
        apart = [value for name, value in point.items() if name not in together]
        groups[repr(apart if together else index)].append(index)

    runs: dict[tuple[int, int], Run] = {}
    for members, (place, seed) in product(groups.values(), enumerate(seeds)):
        rows = np.tile(np.arange(count), len(members))
        settings = fixed | points[members[0]]
        for name, value in settings.items():
            if name in together:
                settings[name] = np.repeat([points[index][name] for index in members], count)
            elif name in per_image and np.ndim(value):
                settings[name] = check_per_image(name, value, count)[rows]
            elif name == "mask_init" and np.shape(value)[:-2] == (count,):
                settings[name] = np.asarray(value)[rows]
        given = [] if classes is None else [_rows_of(classes, count, rows)]
        told = progress and share_of(progress, len(runs), len(members), calls)
        found = method(
            model, pixels[rows], *given, key=seed, ids=ids[rows], progress=told, **settings
        )
        found = jax.device_get(found)
        for number, index in enumerate(members):
            # A result of its own is left whole: not all its arrays need lead with the images.
            own = (
                take_rows(found, slice(number * count, (number + 1) * count)) if together else found
            )
            scores = jax.device_get(score(model, pixels, own, key=seed, ids=ids)) if score else None
            runs[index, place] = Run(points[index], seed, own, scores)
    return Sweep(pixels, [runs[place] for place in sorted(runs)])
