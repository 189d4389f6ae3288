"""`sweep`: any method over a grid of settings, seeds and images."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Generic, TypeVar, overload

import jax
import numpy as np

from jaxperturb.attack.curve import Robustness
from jaxperturb.checks import check_count, check_ids, check_per_image, without_tensors
from jaxperturb.engine.declaration import Declaration, declaration_of
from jaxperturb.engine.result import Drawable, Result
from jaxperturb.engine.settings import Settings
from jaxperturb.explain.scores import SCORES, Scores
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import pixels_for
from jaxperturb.runtime.chunks import part_of, take_rows
from jaxperturb.runtime.devices import check_memory
from jaxperturb.types import AnyArray, Ids, Images, Labels, Progress

MAX_CALLS = 10_000

Returned = TypeVar("Returned")


@dataclass(frozen=True)
class SweepRun(Generic[Returned]):
    """One point of the grid with one seed.

    Attributes:
        settings: The values of the swept settings.
        seed: The `key` of the call.
        result: What the method returned, with NumPy arrays.
        scores: What `score` made of the result, if it was given.
    """

    settings: Settings
    seed: int
    result: Returned
    scores: Scores | None = None

    def columns(self) -> dict[str, np.ndarray]:
        """Whatever the result and the scores hold as one number for each image."""
        fields = vars(self.result)
        columns = {name: v for name, v in fields.items() if getattr(v, "ndim", None) == 1}
        if isinstance(self.result, Robustness):
            radii = columns.pop("eps")
            for name in ("robust", "flipped"):
                for radius, flags in zip(radii, fields[name], strict=True):
                    columns[f"{name}_at_{radius:.6g}"] = flags
        for name, terms in fields.get("history", {}).items():
            if terms.size:
                columns[f"last_{name}"] = terms[:, -1]
        if self.scores:
            columns |= {name: getattr(self.scores, name) for name in SCORES}
        # An attack's result has `steps` too, and a setting must keep its name.
        return {f"{k}_taken" if k in self.settings else k: v for k, v in columns.items()}


@dataclass(frozen=True, repr=False)
class Sweep(Drawable, Generic[Returned]):
    """The outcome of `sweep`. Its length is the number of runs, and indexing selects runs.

    Attributes:
        images: (N, H, W, C) the images of every run.
        runs: The runs in the grid's order, with the seeds changing fastest. Each has `settings`,
            `seed`, `result` and `scores`.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> swept = jp.sweep(jp.pgd, model, images, grid={"eps": [0.01, 0.1]})
        >>> swept
        Sweep(2 runs on 2 images, over eps)
        >>> swept[1].settings, swept[1].result.success.tolist()
        ({'eps': 0.1}, [True, True])
    """

    images: np.ndarray
    runs: list[SweepRun[Returned]]

    def table(self) -> list[Settings]:
        """List the settings and the findings of each run on each image.

        Returns:
            A dict for each run and image, as `pandas.DataFrame` and `csv.DictWriter` take them.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
            >>> row = jp.sweep(jp.pgd, model, images, grid={"eps": [0.01, 0.1]}).table()[-1]
            >>> row["image"], row["eps"], row["success"]
            (1, 0.1, True)
        """
        rows = []
        for run in self.runs:
            columns = run.columns()
            for image in range(len(self.images)):
                cells = {name: values[image].item() for name, values in columns.items()}
                rows.append({"image": image, **run.settings, "seed": run.seed, **cells})
        return rows

    def __len__(self) -> int:
        return len(self.runs)

    def __iter__(self) -> Iterator[SweepRun[Returned]]:
        return iter(self.runs)

    @overload
    def __getitem__(self, index: int) -> SweepRun[Returned]: ...

    @overload
    def __getitem__(self, index: slice) -> Sweep[Returned]: ...

    def __getitem__(self, index: int | slice) -> SweepRun[Returned] | Sweep[Returned]:
        if isinstance(index, slice):
            return Sweep(self.images, self.runs[index])
        return self.runs[index]

    def __repr__(self) -> str:
        names = ", ".join(self.runs[0].settings) if self.runs else ""
        return f"Sweep({len(self):,} runs on {len(self.images):,} images, over {names or 'seeds'})"


def _rows_of(classes: Labels, count: int, rows: np.ndarray) -> np.ndarray:
    """These rows of the classes, which may be one for all images, or rows of another head's."""
    values = without_tensors(classes)
    if np.ndim(values) == 2:
        return np.broadcast_to(values, (count, np.shape(values)[1]))[rows]
    selected = check_per_image("classes", np.array(values, object), count)[rows]
    has_names = any(isinstance(value, str) for value in selected)
    return selected if has_names else np.array(selected.tolist())


def _grid_points(grid: Mapping[str, Sequence[object] | AnyArray], seeds: int) -> list[Settings]:
    """Every combination of the grid's values."""
    for name, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise ValueError(f"The grid takes a list of values for {name}, not {values!r}.")
    calls = prod(map(len, grid.values())) * seeds
    check_count("The number of settings × seeds", calls, 1, MAX_CALLS)
    lists = [values.tolist() if hasattr(values, "tolist") else values for values in grid.values()]
    return [dict(zip(grid, point, strict=True)) for point in product(*lists)]


def _batched_settings(method: Declaration, points: Sequence[Settings]) -> list[str]:
    """The swept settings whose values can share one batch, as a number for each image."""

    def is_batched(name: str) -> bool:
        setting = method.settings.get(name)
        takes_numbers = setting and setting.each_image and setting.each_image.rank == 0
        are_numbers = all(point[name] is not None and not np.ndim(point[name]) for point in points)
        return bool(takes_numbers) and are_numbers

    return list(filter(is_batched, points[0]))


def _batches(points: Sequence[Settings], batched: Sequence[str]) -> list[list[int]]:
    """Group the indices of the points that differ only in the `batched` settings."""
    if not batched:
        return [[index] for index in range(len(points))]
    groups = defaultdict(list)
    for index, point in enumerate(points):
        others = [value for name, value in point.items() if name not in batched]
        groups[repr(others)].append(index)
    return list(groups.values())


def sweep(
    method: Callable[..., Returned],
    model: Classifier,
    images: Images,
    classes: Labels | None = None,
    *,
    grid: Mapping[str, Sequence[object] | AnyArray],
    seeds: Sequence[int] = (0,),
    score: Callable[..., Scores] | None = None,
    ids: Ids | None = None,
    progress: Progress | None = None,
    **fixed: object,
) -> Sweep[Returned]:
    """Run a method for every combination of the grid's values, and for every seed.

    Each run equals a separate call, up to rounding. Numeric settings share one compiled program,
    and the values of a `PerImage` setting, such as a weight or a radius, run in one batch.

    Args:
        method: A function such as `pixel_mask`, `pgd`, `robustness` or `remove_patch`, or your
            own with the same signature.
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        classes: The method's targets or labels. By default the predictions.
        grid: The values of each setting, such as `{"l1": [1, 2, 4], "tv": [10, 100]}`.
        seeds: Each is the `key` of one run at every point of the grid.
        score: For explanations, `score_maps` or a `functools.partial` of it. By default nothing
            is scored.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the runs that are done, and the runs in all.
        **fixed: The method's other settings.

    Returns:
        The result of every run. Its `table` lists them, and its `plot` shows them.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> swept = jp.sweep(jp.pgd, model, images, grid={"eps": [0.01, 0.1]}, steps=10)
        >>> [run.result.success.tolist() for run in swept]
        [[False, False], [True, True]]
    """
    pixels, declared = pixels_for(model, images), declaration_of(method)
    count, ids = len(pixels), check_ids(ids, len(pixels))
    for name in grid:
        if name in fixed:
            raise ValueError(f"{name} is both swept and fixed.")
    declared.refuse_unknown([*grid, *fixed])
    points = _grid_points(grid, len(seeds))
    calls = len(points) * len(seeds)
    check_memory(f"A sweep of {calls:,} runs on {count:,} images", 2 * calls * pixels.nbytes)
    batched = _batched_settings(declared, points)

    runs: dict[tuple[int, int], SweepRun[Returned]] = {}
    for members, (seed_index, seed) in product(_batches(points, batched), enumerate(seeds)):
        rows = np.tile(np.arange(count), len(members))
        settings = declared.for_rows(declared.bound | fixed | points[members[0]], count, rows)
        for name in batched:
            settings[name] = np.repeat([points[index][name] for index in members], count)
        whole = declared.call(
            model,
            pixels[rows],
            None if classes is None else _rows_of(classes, count, rows),
            key=seed,
            ids=ids[rows],
            progress=part_of(progress, len(runs), len(members), calls),
            **settings,
        )
        whole = jax.device_get(whole)
        for place, index in enumerate(members):
            # A result without batch mates is left whole: its arrays need not lead with the images.
            own_rows = slice(place * count, (place + 1) * count)
            result = take_rows(whole, own_rows) if batched else whole
            if isinstance(result, Result) and result.images is not None:
                result = replace(result, images=pixels)  # one copy serves all runs
            scores = score(model, pixels, result, key=seed, ids=ids) if score else None
            runs[index, seed_index] = SweepRun(points[index], seed, result, jax.device_get(scores))
    return Sweep(pixels, [runs[place] for place in sorted(runs)])
