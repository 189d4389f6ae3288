"""How well patches work, and how well the defence finds and removes them.

Patches are trained on the first half of the photographs and kept in --out. Every figure is from
the second half. The attack on the defence is slow, and runs on the first model only.
"""

import argparse
import io
import json
from pathlib import Path
from typing import Any

import cv2
import jax
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.patch_set import ADAPTIVE, RECIPES, Recipe, trained
from benchmarks.photographs import Photographs, halves
from jaxperturb.defend.boxes import inside
from jaxperturb.io.images import to_picture
from jaxperturb.viz.plots import render

# This many more trials have the patch against an edge or in a corner.
AT_THE_BORDER = 32


def overlap(boxes: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Intersection over union."""

    def area(first: np.ndarray, end: np.ndarray) -> np.ndarray:
        return (end - first).clip(0).prod(1)

    shared = area(np.maximum(boxes, true)[:, :2], np.minimum(boxes, true)[:, 2:])
    return shared / (area(*np.split(boxes, 2, 1)) + area(*np.split(true, 2, 1)) - shared)


def _border_corners(size: tuple[int, ...], side: int) -> np.ndarray:
    """The four corners and a random place on each of the four edges, in turn."""
    shares = [(a, b) for a in (0, np.nan, 1) for b in (0, np.nan, 1) if not np.isnan([a, b]).all()]
    places = np.resize(shares, (AT_THE_BORDER, 2))
    places = np.where(np.isnan(places), np.random.default_rng(0).random(places.shape), places)
    return (places * np.subtract(size, side)).astype(int)


def as_jpeg(images: np.ndarray, quality: int) -> np.ndarray:
    def saved(image: np.ndarray) -> np.ndarray:
        to_picture(image).save(file := io.BytesIO(), "JPEG", quality=quality)
        return np.asarray(Image.open(file))

    return np.stack([saved(image) for image in images])


def _telea(images: np.ndarray, holes: np.ndarray) -> np.ndarray:
    pairs = zip(np.rint(images * 255).astype(np.uint8), holes.astype(np.uint8), strict=True)
    return np.stack([cv2.inpaint(image, hole, 3, cv2.INPAINT_TELEA) for image, hole in pairs])


def measure_patch(model: jp.Classifier, recipe: Recipe, patch: jp.Patch, test: Photographs) -> Any:
    """Boxes and scores are those of the trials in which the patch works. A miss has an IoU of 0."""
    count, size = len(test.labels), test.images.shape[1:3]
    options: dict[str, Any] = {"max_angle": recipe.max_angle, "key": recipe.target}
    corners = _border_corners(size, recipe.size)
    anywhere = jp.try_patch(model, test.images, patch, **options)
    border = jp.try_patch(model, test.images[-AT_THE_BORDER:], patch, corners=corners, **options)
    trial = jax.tree.map(lambda *parts: np.concatenate(parts), anywhere, border)
    labels, won = np.concatenate([test.labels, test.labels[-AT_THE_BORDER:]]), trial.success

    def accuracy(images: Any) -> float:
        return float((np.asarray(model(images)).argmax(1) == labels).mean())

    ours, published = (
        jax.device_get(jp.remove_patch(model, trial.patched, preset=p)) for p in (None, "published")
    )
    holes = inside(trial.box, size, np)
    row = {
        "success": won[:count].mean(),
        "success at the border": won[count:].mean(),
        "found": ours.found[won].mean(),
        "iou": overlap(ours.box, trial.box)[won].mean(),
        "edge error": np.median(np.abs(ours.box - trial.box)[won].max(1)),
        "published iou": overlap(published.box, trial.box)[won].mean(),
        "success despite the defence": (ours.predictions == recipe.target).mean(),
        "accuracy attacked": (trial.predictions == labels).mean(),
        "accuracy published": (published.predictions == labels).mean(),
        "accuracy defended": (ours.predictions == labels).mean(),
        "accuracy true box": accuracy(jp.fill_holes(trial.patched, holes)),
    }
    if recipe.size == 66 and recipe.group == "square":
        row["accuracy true box, Telea"] = accuracy(_telea(trial.patched, holes))
        lossy = jax.device_get(jp.remove_patch(model, as_jpeg(trial.patched[:50], 75)))
        still = lossy.input_logits.argmax(1) == recipe.target
        row |= {"success as JPEG": still.mean(), "found as JPEG": lossy.found[still].mean()}
    scores = {"default": ours.score[won].tolist(), "published": published.score[won].tolist()}
    return {name: float(value) for name, value in row.items()} | {"scores": scores}


def harmless(images: np.ndarray, side: int = 66) -> dict[str, Any]:
    """Photographs with a square that was not optimised, and textures that fill the frame."""
    random, (count, height, width, _) = np.random.default_rng(0), images.shape
    corners = random.integers(0, min(height, width) - side, (count, 2))
    squares = {
        "a square of another photograph": np.roll(images, 1, 0)[:, 80 : 80 + side, 80 : 80 + side],
        "a square of one colour": np.tile(random.random((count, 1, 1, 3)), (1, side, side, 1)),
        "a square of noise": random.random((count, side, side, 3)),
    }
    cells = [1 + index % 8 for index in range(count)]
    colours = [random.random((height, width, 3)).repeat(c, 0).repeat(c, 1) for c in cells]
    return {name: jp.apply_patch(images, s, corners) for name, s in squares.items()} | {
        "a photograph shrunk and tiled 4 × 4": np.tile(images[:, ::4, ::4], (1, 4, 4, 1)),
        "random colours in cells of 1 to 8 pixels": [c[:height, :width] for c in colours],
    }


def measure_clean(model: jp.Classifier, test: Photographs) -> dict[str, Any]:
    ours, published = (jp.remove_patch(model, test.images, preset=p) for p in (None, "published"))
    others = harmless(test.images[:50]).items()
    return {
        "touched": float(ours.found.mean()),
        "touched published": float(published.found.mean()),
        "accuracy": float((ours.input_logits.argmax(1) == test.labels).mean()),
        "accuracy defended": float((ours.predictions == test.labels).mean()),
        "accuracy published": float((published.predictions == test.labels).mean()),
        **{name: float(jp.remove_patch(model, images).found.mean()) for name, images in others},
        "scores": {"default": ours.score.tolist(), "published": published.score.tolist()},
    }


def plot_curves(results: dict[str, dict[str, Any]]) -> Image.Image:
    figure = Figure((4.6 * len(results), 3.6), dpi=100, layout="constrained")
    (row,) = figure.subplots(1, len(results), squeeze=False)
    for axes, (name, rows) in zip(row, results.items(), strict=True):
        for preset, label in (("default", "default"), ("published", "Grad-CAM's density")):
            clean = np.array(rows["clean"]["scores"][preset])
            patched = np.concatenate([rows[r.name]["scores"][preset] for r in RECIPES])
            cuts = np.unique([*clean, *patched, np.inf])[::-1, None]
            axes.plot((clean >= cuts).mean(1), (patched >= cuts).mean(1), label=label)
            if preset == "default":
                axes.plot((clean >= 1).mean(), (patched >= 1).mean(), "ko", label="threshold 1")
        axes.set(title=name, xlabel="clean photographs touched", ylabel="working patches found")
        axes.legend(loc="lower right")
        axes.grid(alpha=0.3)
    return render(figure)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.patch_defence", description=__doc__)
    parser.add_argument("images", type=Path, help="ImageNet photographs, with a labels.csv")
    parser.add_argument("--models", nargs="+", default=["resnet18.a1_in1k", "resnet50.a1_in1k"])
    parser.add_argument("--out", type=Path, default=Path("runs/patch-defence"))
    options, results = parser.parse_args(), {}
    for name in options.models:
        model, folder = tb.load(name), options.out / name
        training, test = halves(options.images, model)
        rows = results[name] = {"clean": measure_clean(model, test)}
        for recipe in RECIPES + ADAPTIVE * (name == options.models[0]):
            patch = trained(recipe, model, training.images, folder)
            rows[recipe.name] = measure_patch(model, recipe, patch, test)
        for label, row in rows.items():
            print(name, label, {k: round(v, 3) for k, v in row.items() if k != "scores"})
        (folder / "results.json").write_text(json.dumps(rows))
    plot_curves(results).save(options.out / "roc.png")


if __name__ == "__main__":
    main()
