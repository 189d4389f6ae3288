"""The scores of every explanation method, on the second half of a folder of photographs.

The folder has a labels.csv and a boxes.json. Results are kept in --out, so the same command
resumes where it stopped, and a larger --slow computes only what is missing.
"""

import argparse
import json
from functools import partial
from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.photographs import Photographs, halves
from benchmarks.saliency_maps import BLOCK, CONTENDERS, in_blocks, maps_of
from benchmarks.tables import print_table
from jaxperturb.explain.scores import SCORES, pointing
from jaxperturb.ops.filters import resize
from jaxperturb.types import AnyArray
from torch_bridge.loading.random_weights import randomize

CURVE_STEPS = 10
METHODS = ("grad-cam", "meaningful", "pixel-mask", "extremal")
# The methods that also get the sanity checks.
CHECKED = (*METHODS, "meaningful fine")
# The methods whose scores are compared image by image.
PAIRS = [
    *((name, f"{name} published") for name in METHODS[1:]),
    *product(("meaningful", "meaningful fine", "pixel-mask"), ("grad-cam", "extremal published")),
    ("extremal", "grad-cam"),
]
# By method and then by score, a value for each image.
Results = dict[str, dict[str, np.ndarray]]


def interval(values: np.ndarray, sign: str = "") -> str:
    """Format the mean ± half of its 95% t interval. With `sign="+"`, the sign is always shown."""
    values = values[~np.isnan(values)]
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():{sign}.3f} ± {half_width:.3f}"


def median_interval(values: np.ndarray) -> str:
    """Format the median, and the order statistics that enclose it with at least 95%."""
    ordered = np.sort(values[~np.isnan(values)])
    outside = max(0, int(stats.binom.ppf(0.025, len(ordered), 0.5)) - 1)
    return f"{np.median(ordered):.3g} ({ordered[outside]:.3g} to {ordered[-1 - outside]:.3g})"


def mosaics(test: Photographs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tile photographs of four different classes, at half size, into each image.

    Returns:
        The images, their target classes, and the box of the quarter that shows the target. Each of
        the four quarters takes its turn.
    """
    _, first_of_class = np.unique(test.labels, return_index=True)
    height, width = test.images.shape[1] // 2, test.images.shape[2] // 2
    small = jax.image.resize(test.images, (len(test.images), height, width, 3), "linear")
    groups = np.sort(first_of_class)[: len(first_of_class) // 4 * 4].reshape(-1, 4)
    tiles = np.asarray(small)[groups].reshape(-1, 2, 2, height, width, 3).swapaxes(2, 3)
    quarters = np.arange(len(groups)) % 4
    corners = np.stack([quarters // 2 * height, quarters % 2 * width], 1)
    boxes = np.hstack([corners, corners + np.array([height, width])])[:, None]
    targets = test.labels[groups[np.arange(len(groups)), quarters]]
    return tiles.reshape(-1, 2 * height, 2 * width, 3).clip(0, 1), targets, boxes


def published_loss(model: jp.Classifier, test: Photographs, masks: np.ndarray) -> np.ndarray:
    """Return PixelMask's published loss at these masks, on 32 draws that no run has seen."""
    images, targets = test.images[: len(masks)], test.labels[: len(masks)]
    one_step = jp.pixel_mask(
        model,
        images,
        targets,
        preset="published",
        steps=1,
        noise_samples=32,
        mask_init=masks,
        key=1,
    )
    return np.asarray(one_step.history["loss"][:, 0])


def rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's correlation of two maps, at 56 × 56."""
    small = [np.ravel(resize(jnp.asarray(saliency), (56, 56))) for saliency in (first, second)]
    return stats.spearmanr(*small)[0]


class Study:
    """The model that is explained, a second model that judges the maps, and the photographs."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.out = options.out
        self.model = tb.load(options.model)
        self.judge = tb.load(options.judge)
        _, self.test = halves(options.images, self.model)
        boxes = json.loads((options.images / "boxes.json").read_bytes())
        self.boxes = [jp.fit_boxes(boxes[path.name], path, self.model) for path in self.test.paths]

    def measure(self, name: str) -> dict[str, np.ndarray]:
        """Return a method's "saliency", its "seconds" and every score, for each photograph."""
        count = self.options.slow if CONTENDERS[name].is_slow else self.options.count
        images, labels = self.test.images[:count], self.test.labels[:count]
        explained = maps_of(name, self.model, images, labels, self.out / "maps")

        def score(rows: np.ndarray) -> dict[str, AnyArray]:
            boxes = [self.boxes[row] for row in rows]
            block = images[rows], explained["saliency"][rows], labels[rows]
            by_model = jp.score_maps(self.model, *block, boxes=boxes, steps=CURVE_STEPS)
            by_judge = jp.score_maps(self.judge, *block, steps=CURVE_STEPS // 2)
            scores = {key: getattr(by_model, key) for key in SCORES}
            return scores | {
                f"{key}, second model": getattr(by_judge, key) for key in [*SCORES][:2]
            }

        return explained | in_blocks(self.out / "scores" / name, len(images), score)

    def mosaic_pointing(self, name: str) -> np.ndarray:
        """Play the pointing game on mosaics, where a bias toward the centre does not help."""
        images, targets, boxes = mosaics(self.test)
        maps = maps_of(name, self.model, images, targets, self.out / "mosaics")["saliency"]
        play = jax.vmap(partial(pointing, tolerance=0))
        return np.asarray(play(jax.device_put(maps), jax.device_put(boxes)))

    def likeness_to_random_weights(self, results: Results) -> dict[str, np.ndarray]:
        """Correlate each map with the one that random weights give (Adebayo et al.)."""
        source = tb.load_source(self.options.model, pretrained=False)
        randomize(source)
        random_model = source.classifier()
        images, labels = self.test.images[:BLOCK], self.test.labels[:BLOCK]
        correlations = {}
        for name in CHECKED:
            maps = maps_of(name, random_model, images, labels, self.out / "random")["saliency"]
            pairs = zip(results[name]["saliency"], maps, strict=False)  # only the first block
            correlations[name] = np.array([rank_correlation(*pair) for pair in pairs])
        return correlations


def print_scores(results: Results, keys: list[str]) -> None:
    rows = []
    for name, result in results.items():
        row = [name, len(result["seconds"]), f"{np.median(result['seconds']):.3g}"]
        for key in keys:
            # Conciseness divides by p, so a few unsure photographs would swamp its mean.
            summarise = median_interval if key == "conciseness" else interval
            row.append(summarise(result[key]))
        rows.append(row)
    print_table(["method", "photographs", "seconds", *keys], rows)


def print_differences(results: Results, keys: list[str]) -> None:
    rows = []
    for first, second in PAIRS:
        count = len(results[second]["seconds"])
        gaps = [results[first][key][:count] - results[second][key] for key in keys]
        rows.append([f"{first} − {second}", count, *(interval(gap, "+") for gap in gaps)])
    print_table(["difference", "photographs", *keys], rows)


def print_sanity_checks(study: Study, results: Results) -> None:
    likeness = study.likeness_to_random_weights(results)
    rows = []
    for name in ("random", "centre", *CHECKED):
        correlation = interval(likeness[name]) if name in likeness else ""
        rows.append([name, interval(study.mosaic_pointing(name)), correlation])
    print_table(["method", "pointing on mosaics", "rank correlation with random weights"], rows)


def report(study: Study, results: Results) -> None:
    keys = [key for key in results["centre"] if key not in ("saliency", "seconds")]
    print_scores(results, keys)
    print_differences(results, [key for key in keys if key not in ("conciseness", "hallucination")])
    for name in ("pixel-mask quick", "pixel-mask published"):
        losses = published_loss(study.model, study.test, results[name]["saliency"])
        print(f"{name}: median loss {np.median(losses):.4f} of {losses.round(4)}\n")
    print_sanity_checks(study, results)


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
