"""Every explanation method and preset, and the baselines, with their maps kept in a folder."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxperturb as jp
from jaxperturb.io.files import replacing
from jaxperturb.types import AnyArray

# Maps are computed and saved this many at a time, which is enough to keep two cores busy.
BLOCK = 8


def _random(
    model: jp.Classifier, images: np.ndarray, targets: np.ndarray, ids: np.ndarray
) -> np.ndarray:
    """Random maps, as coarse as Grad-CAM's: noise in single pixels would destroy any class."""
    cells = np.stack([np.random.default_rng(seed).random((7, 7)) for seed in ids])
    return np.asarray(jax.image.resize(cells, images.shape[:3], "bicubic"))


def _centre(
    model: jp.Classifier, images: np.ndarray, targets: np.ndarray, ids: np.ndarray
) -> np.ndarray:
    """The same Gaussian in the centre of every image."""
    rows, columns = (np.linspace(-1, 1, side) for side in images.shape[1:3])
    return np.broadcast_to(np.exp(-2 * (rows[:, None] ** 2 + columns**2)), images.shape[:3])


class Explainer(NamedTuple):
    """A method or a baseline. One that `is_slow` is run on fewer images."""

    explain: Callable[..., jp.Explanation | np.ndarray]
    is_slow: bool = False

    def maps(
        self, model: jp.Classifier, images: np.ndarray, targets: np.ndarray, ids: np.ndarray
    ) -> np.ndarray:
        """Return the (N, H, W) saliency maps."""
        result = self.explain(model, images, targets, ids=ids)
        return np.asarray(result.saliency if isinstance(result, jp.Explanation) else result)


CONTENDERS = {
    "random": Explainer(_random),
    "centre": Explainer(_centre),
    "grad-cam": Explainer(jp.grad_cam),
    "meaningful": Explainer(jp.meaningful_perturbation),
    "meaningful fine": Explainer(partial(jp.meaningful_perturbation, preset="fine")),
    "meaningful published": Explainer(partial(jp.meaningful_perturbation, preset="published")),
    "meaningful authors": Explainer(
        partial(jp.meaningful_perturbation, preset="authors"), is_slow=True
    ),
    "pixel-mask": Explainer(jp.pixel_mask),
    "pixel-mask quick": Explainer(partial(jp.pixel_mask, preset="quick"), is_slow=True),
    "pixel-mask published": Explainer(partial(jp.pixel_mask, preset="published"), is_slow=True),
    "extremal": Explainer(jp.extremal_perturbation),
    "extremal published": Explainer(
        partial(jp.extremal_perturbation, preset="published"), is_slow=True
    ),
}


def cached(path: Path, compute: Callable[[], Mapping[str, AnyArray]]) -> dict[str, np.ndarray]:
    """Load arrays from the .npz `path`, after computing and saving them if it is missing."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        arrays: Mapping[str, Any] = compute()
        with replacing(path) as temporary:
            np.savez(temporary, **arrays)
    return dict(np.load(path))


def in_blocks(
    stem: Path, count: int, compute: Callable[[np.ndarray], Mapping[str, AnyArray]]
) -> dict[str, np.ndarray]:
    """Call `compute(rows)` on blocks of the first `count` rows, and join the results.

    Each block is saved in a file whose name starts with `stem`, so a later run for as many rows
    or more computes only the missing blocks.
    """
    blocks = [np.arange(first, min(first + BLOCK, count)) for first in range(0, count, BLOCK)]
    parts = [
        cached(stem.with_name(f"{stem.name} {rows[0]}-{rows[-1]}.npz"), partial(compute, rows))
        for rows in blocks
    ]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def maps_of(
    name: str, model: jp.Classifier, images: np.ndarray, targets: np.ndarray, folder: Path
) -> dict[str, np.ndarray]:
    """Return each image's "saliency" by the method `name`, and the "seconds" that it took."""

    def compute(rows: np.ndarray) -> Mapping[str, AnyArray]:
        started = time.perf_counter()
        maps = CONTENDERS[name].maps(model, images[rows], targets[rows], ids=rows)
        saliency = np.asarray(maps, np.float32)
        seconds = np.full(len(rows), (time.perf_counter() - started) / len(rows))
        return {"saliency": saliency, "seconds": seconds}

    return in_blocks(folder / name, len(images), compute)
