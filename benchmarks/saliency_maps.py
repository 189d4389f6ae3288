"""Every explanation method and preset, and the baselines, with their maps kept in a folder."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxperturb as jp
from jaxperturb.io.files import replacing
from jaxperturb.runtime.chunks import take_rows

# Maps are made, and kept, this many at a time. It fills two cores.
BLOCK = 8


def _random(model: jp.Classifier, images: np.ndarray, targets: Any, ids: Any) -> np.ndarray:
    """At Grad-CAM's resolution: noise in single pixels would destroy any class at once."""
    cells = np.stack([np.random.default_rng(own).random((7, 7)) for own in ids])
    return np.asarray(jax.image.resize(cells, images.shape[:3], "bicubic"))


def _centre(model: jp.Classifier, images: np.ndarray, targets: Any, ids: Any) -> np.ndarray:
    rows, columns = (np.linspace(-1, 1, side) for side in images.shape[1:3])
    return np.broadcast_to(np.exp(-2 * (rows[:, None] ** 2 + columns**2)), images.shape[:3])


class Contender(NamedTuple):
    explain: Callable[..., Any]
    is_slow: bool = False


CONTENDERS = {
    "random": Contender(_random),
    "centre": Contender(_centre),
    "grad-cam": Contender(jp.grad_cam),
    "meaningful": Contender(jp.meaningful_perturbation),
    "meaningful fine": Contender(partial(jp.meaningful_perturbation, preset="fine")),
    "meaningful published": Contender(partial(jp.meaningful_perturbation, preset="published")),
    "meaningful authors": Contender(partial(jp.meaningful_perturbation, preset="authors"), True),
    "pixel-mask": Contender(jp.pixel_mask),
    "pixel-mask quick": Contender(partial(jp.pixel_mask, preset="quick"), True),
    "pixel-mask published": Contender(partial(jp.pixel_mask, preset="published"), True),
    "extremal": Contender(jp.extremal_perturbation),
    "extremal published": Contender(partial(jp.extremal_perturbation, preset="published"), True),
}


def kept(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, np.ndarray]:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        arrays = compute()
        with replacing(path) as temporary:
            np.savez(temporary, **arrays)
    return dict(np.load(path))


def in_blocks(
    stem: Path, count: int, compute: Callable[[np.ndarray], dict[str, Any]]
) -> dict[str, np.ndarray]:
    """`compute(rows)` for all rows. A later run, for as many rows or more, does only what lacks."""
    blocks = [np.arange(first, min(first + BLOCK, count)) for first in range(0, count, BLOCK)]
    parts = [
        kept(stem.with_name(f"{stem.name} {rows[0]}-{rows[-1]}.npz"), partial(compute, rows))
        for rows in blocks
    ]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def maps_of(
    name: str, model: jp.Classifier, images: np.ndarray, targets: np.ndarray, folder: Path
) -> dict[str, np.ndarray]:
    """Each image's "saliency", and the "seconds" that it took."""

    def compute(rows: np.ndarray) -> dict[str, Any]:
        started = time.perf_counter()
        found = CONTENDERS[name].explain(model, *take_rows((images, targets), rows), ids=rows)
        saliency = np.asarray(getattr(found, "saliency", found), np.float32)
        seconds = np.full(len(rows), (time.perf_counter() - started) / len(rows))
        return {"saliency": saliency, "seconds": seconds}

    return in_blocks(folder / name, len(images), compute)
