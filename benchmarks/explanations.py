"""The scores of every explanation method, on the second half of a folder of photographs.

The folder has a labels.csv and a boxes.json. Results are kept in --out, so the same command goes
on where it stopped, and a larger --slow computes only what lacks.
"""

import argparse
import json
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import stats

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.photographs import Photographs, halves
from benchmarks.saliency_maps import BLOCK, CONTENDERS, in_blocks, maps_of
from benchmarks.tables import print_table
from jaxperturb.explain.scores import SCORES, pointing
from jaxperturb.ops.filters import resize
from torch_bridge.loading.random_weights import randomize

CURVE_STEPS = 10
METHODS = ("grad-cam", "meaningful", "pixel-mask", "extremal")
CHECKED = (*METHODS, "meaningful fine")
PAIRS = [
    *((name, f"{name} published") for name in METHODS[1:]),
    *product(("meaningful", "meaningful fine", "pixel-mask"), ("grad-cam", "extremal published")),
    ("extremal", "grad-cam"),
]
Results = dict[str, dict[str, np.ndarray]]


def interval(values: np.ndarray, sign: str = "") -> str:
    """The mean, and half of its 95% t interval."""
    values = values[~np.isnan(values)]
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():{sign}.3f} ± {half:.3f}"


def median_interval(values: np.ndarray) -> str:
    """The median, and the order statistics that enclose it with at least 95%."""
    ordered = np.sort(values[~np.isnan(values)])
    outside = max(0, int(stats.binom.ppf(0.025, len(ordered), 0.5)) - 1)
    return f"{np.median(ordered):.3g} ({ordered[outside]:.3g} to {ordered[-1 - outside]:.3g})"


def mosaics(test: Photographs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Four photographs of different classes at half size. Each quarter is the target in turn."""
    _, first = np.unique(test.labels, return_index=True)
    height, width = test.images.shape[1] // 2, test.images.shape[2] // 2
    small = jax.image.resize(test.images, (len(test.images), height, width, 3), "linear")
    groups = np.sort(first)[: len(first) // 4 * 4].reshape(-1, 4)
    tiles = np.asarray(small)[groups].reshape(-1, 2, 2, height, width, 3).swapaxes(2, 3)
    quarters = np.arange(len(groups)) % 4
    corners = np.stack([quarters // 2 * height, quarters % 2 * width], 1)
    boxes = np.hstack([corners, corners + np.array([height, width])])[:, None]
    targets = test.labels[groups[np.arange(len(groups)), quarters]]
    return tiles.reshape(-1, 2 * height, 2 * width, 3).clip(0, 1), targets, boxes


def published_loss(model: jp.Classifier, test: Photographs, masks: np.ndarray) -> np.ndarray:
    """PixelMask's published objective at these masks, on 32 draws that no run has seen."""
    images, targets = test.images[: len(masks)], test.labels[: len(masks)]
    options: dict[str, Any] = {"steps": 1, "noise_samples": 32, "mask_init": masks, "key": 1}
    return np.asarray(
        jp.pixel_mask(model, images, targets, preset="published", **options).history["loss"][:, 0]
    )


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.out = options, options.out
        self.model, self.judge = tb.load(options.model), tb.load(options.judge)
        _, self.test = halves(options.images, self.model)
        boxes = json.loads((options.images / "boxes.json").read_bytes())
        self.boxes = [jp.fit_boxes(boxes[p.name], p, self.model) for p in self.test.paths]

    def measure(self, name: str) -> dict[str, np.ndarray]:
        count = self.options.slow if CONTENDERS[name].is_slow else self.options.count
        images, labels = self.test.images[:count], self.test.labels[:count]
        found = maps_of(name, self.model, images, labels, self.out / "maps")

        def score(rows: np.ndarray) -> dict[str, Any]:
            boxes = [self.boxes[row] for row in rows]
            arguments = images[rows], found["saliency"][rows], labels[rows]
            own = jp.score_maps(self.model, *arguments, boxes=boxes, steps=CURVE_STEPS)
            other = jp.score_maps(self.judge, *arguments, steps=CURVE_STEPS // 2)
            seconds = {f"{key}, second model": getattr(other, key) for key in SCORES[:2]}
            return {key: getattr(own, key) for key in SCORES} | seconds

        return found | in_blocks(self.out / "scores" / name, len(images), score)

    def mosaic_pointing(self, name: str) -> np.ndarray:
        images, targets, boxes = mosaics(self.test)
        maps = maps_of(name, self.model, images, targets, self.out / "mosaics")["saliency"]
        return np.asarray(
            jax.vmap(partial(pointing, tolerance=0))(jax.device_put(maps), jax.device_put(boxes))
        )

    def likeness_to_random_weights(self, results: Results) -> dict[str, np.ndarray]:
        """The rank correlation of each map with the one from random weights (Adebayo et al.)."""
        source = tb.load_source(self.options.model, pretrained=False)
        randomize(source)
        arguments = source.classifier(), self.test.images[:BLOCK], self.test.labels[:BLOCK]

        def correlation(*maps: np.ndarray) -> float:
            return stats.spearmanr(*(np.ravel(resize(m, (56, 56))) for m in maps))[0]  # type: ignore[arg-type]

        others = {
            name: maps_of(name, *arguments, self.out / "random")["saliency"] for name in CHECKED
        }
        return {
            n: np.array(list(map(correlation, results[n]["saliency"], m)))
            for n, m in others.items()
        }


def report(study: Study, results: Results) -> None:
    keys = [key for key in results["centre"] if key not in ("saliency", "seconds")]

    def summary(key: str, values: np.ndarray) -> str:
        """Conciseness divides by p, so a few unsure photographs would swamp its mean."""
        return median_interval(values) if key == "conciseness" else interval(values)

    rows = [
        [
            name,
            len(r["seconds"]),
            f"{np.median(r['seconds']):.3g}",
            *(summary(k, r[k]) for k in keys),
        ]
        for name, r in results.items()
    ]
    print_table(["method", "photographs", "seconds", *keys], rows)

    keys, rows = [key for key in keys if key not in ("conciseness", "hallucination")], []
    for first, second in PAIRS:
        count = len(results[second]["seconds"])
        gaps = [results[first][key][:count] - results[second][key] for key in keys]
        rows.append([f"{first} − {second}", count, *(interval(gap, "+") for gap in gaps)])
    print_table(["difference", "photographs", *keys], rows)

    for name in ("pixel-mask quick", "pixel-mask published"):
        losses = published_loss(study.model, study.test, results[name]["saliency"])
        print(f"{name}: median loss {np.median(losses):.4f} of {losses.round(4)}\n")
    likeness = study.likeness_to_random_weights(results)
    rows = [
        [
            name,
            interval(study.mosaic_pointing(name)),
            interval(likeness[name]) if name in likeness else "",
        ]
        for name in ("random", "centre", *CHECKED)
    ]
    print_table(["method", "pointing on mosaics", "rank correlation with random weights"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.explanations", description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--judge", default="resnet50.a1_in1k", help="a second model to score with")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--slow", type=int, default=20, help="photographs for the slow presets")
    parser.add_argument("--out", type=Path, default=Path("runs/explanations"))
    study = Study(parser.parse_args())
    report(study, {name: study.measure(name) for name in CONTENDERS})


if __name__ == "__main__":
    main()
