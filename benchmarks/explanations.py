"""Compares explanation methods on the second half of a folder of photographs, and on its mosaics.

The folder has a labels.csv and a boxes.json. A method is a name, or "NAME PRESET".
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.photographs import Photographs, halves
from benchmarks.tables import print_table
from jaxperturb import registry
from jaxperturb.explain.comparison import find_explainer
from jaxperturb.explain.score_tables import markdown, score_rows
from jaxperturb.explain.scores import pointing
from jaxperturb.types import PyTree

CURVE_STEPS = 10
METHODS = [*registry.EXPLAINERS, "grad-cam++", "layer-cam"]


def mosaics(test: Photographs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tile photographs of four different classes, at half size, into each image.

    Returns:
        The images, their target classes, and the box of the quarter that shows the target. The
        images come four times over, each time with other targets.
    """
    _, first_of_class = np.unique(test.labels, return_index=True)
    height, width = test.images.shape[1] // 2, test.images.shape[2] // 2
    small = jax.image.resize(test.images, (len(test.images), height, width, 3), "linear")
    groups = np.sort(first_of_class)[: len(first_of_class) // 4 * 4].reshape(-1, 4)
    turn, mosaic = np.divmod(np.arange(groups.size), len(groups))
    tiles = np.asarray(small)[groups[mosaic]].reshape(-1, 2, 2, height, width, 3).swapaxes(2, 3)
    quarters = (mosaic + turn) % 4
    corners = np.stack([quarters // 2 * height, quarters % 2 * width], 1)
    boxes = np.hstack([corners, corners + np.array([height, width])])[:, None]
    targets = test.labels[groups[mosaic, quarters]]
    return tiles.reshape(-1, 2 * height, 2 * width, 3).clip(0, 1), targets, boxes


def explainer(name: str) -> Callable[..., jp.Explanation]:
    method, _, preset = name.partition(" ")
    call = find_explainer(method).call
    return partial(call, preset=preset) if preset else call


def on_mosaics(model: jp.Classifier, test: Photographs, names: Sequence[str], count: int) -> None:
    """Print how well the methods tell classes apart. A bias toward the centre is no help here."""
    images, targets, boxes = (array[:count] for array in mosaics(test))
    values = {}
    for name in names:
        maps = np.asarray(explainer(name)(model, images, targets).saliency)
        tiles = zip(maps, boxes[:, 0], strict=True)
        inside = [saliency[y0:y1, x0:x1].sum() for saliency, (y0, x0, y1, x1) in tiles]
        hits = jax.vmap(partial(pointing, tolerance=0))(jax.device_put(maps), jax.device_put(boxes))
        share = np.array(inside) / maps.sum((1, 2)).clip(1e-9)
        values[name] = {"share on the tile": share, "pointing": np.asarray(hits)}
    print(markdown(score_rows(values)), end="\n\n", flush=True)


def on_photographs(
    model: jp.Classifier, test: Photographs, options: argparse.Namespace
) -> jp.Comparison:
    """Print the scores and their paired differences, and the seconds, compilation included."""
    rows = slice(options.count)
    paths, images, labels = test.paths[rows], test.images[rows], test.labels[rows]
    listed = json.loads((options.images / "boxes.json").read_bytes())
    seconds: dict[str, float] = {}

    def timed(name: str, *arguments: PyTree, **keywords: PyTree) -> jp.Explanation:
        started = time.perf_counter()
        result = explainer(name)(*arguments, **keywords)
        seconds.setdefault(name, (time.perf_counter() - started) / len(result))
        return result

    found = jp.compare_methods(
        model,
        images,
        {name: partial(timed, name) for name in options.methods},
        labels,
        boxes=[jp.fit_boxes(listed[path.name], path, model) for path in paths],
        steps=CURVE_STEPS,
        random_weights=options.checked,
    )
    print(found.table(), *(found.table(minus=name) for name in options.minus), "", sep="\n\n")
    print_table(["method", "seconds"], ([name, f"{value:.2g}"] for name, value in seconds.items()))
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.explanations", description=__doc__)
    add = parser.add_argument
    add("images", type=Path)
    add("--model", default="resnet18.a1_in1k")
    add("--methods", nargs="+", default=METHODS)
    add("--minus", nargs="*", default=["grad-cam"], help="methods for tables of differences")
    add("--count", type=int, default=50, help="how many photographs")
    add("--checked", type=int, default=4, help="how many of them also get random weights")
    add("--mosaics", type=int, default=0, help="how many mosaics")
    add("--judge", help="a second model, which scores the same maps")
    add("--figure", type=Path, help="where to save the first images' maps")
    options = parser.parse_args()
    model = tb.load(options.model)
    _, test = halves(options.images, model)
    if options.mosaics:
        on_mosaics(model, test, options.methods, options.mosaics)
    if not options.count:
        return
    found = on_photographs(model, test, options)
    if options.figure:
        found.plot().savefig(options.figure)
    if options.judge:
        maps = {name: found.explanations[name] for name in options.methods}
        images, labels = test.images[: options.count], test.labels[: options.count]
        judged = jp.compare_methods(tb.load(options.judge), images, maps, labels, steps=CURVE_STEPS)
        print(judged.table(), *(judged.table(minus=name) for name in options.minus), sep="\n\n")


if __name__ == "__main__":
    main()
