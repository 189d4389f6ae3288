"""How well patches work, and how well the defence finds and removes them.

Patches are trained on the first half of the photographs and kept in --out. Every figure is from
the second half.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path

import jax
import numpy as np

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.camera import as_jpeg, photographed, through_lens
from benchmarks.patch_set import ADAPTIVE, ORDINARY, PRINTABLE, RECIPES, PatchRecipe, trained
from benchmarks.photographs import Photographs, halves
from jaxperturb.defend.boxes import box_masks, union_mask
from jaxperturb.types import AnyArray, Json

# This many more trials have the patch against an edge or in a corner.
AT_THE_BORDER = 32
# The side of a default patch on 224 × 224 images.
DEFAULT_SIDE = 66
# The checks with JPEG files and with harmless images use this many photographs.
SUBSET = 50


def overlap(boxes: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Return the intersection over union of each pair of (N, 4) boxes."""

    def area(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return (end - start).clip(0).prod(1)

    intersection = area(np.maximum(boxes, true)[:, :2], np.minimum(boxes, true)[:, 2:])
    union = area(boxes[:, :2], boxes[:, 2:]) + area(true[:, :2], true[:, 2:]) - intersection
    return intersection / union


def _border_corners(size: tuple[int, ...], side: int) -> np.ndarray:
    """Place patches in the four corners and at random along the four edges, in turn."""
    # A place is a fraction of the free room down and across. NaN stands for a random fraction.
    at_border = [pair for pair in product((0, np.nan, 1), repeat=2) if not np.isnan(pair).all()]
    places = np.resize(at_border, (AT_THE_BORDER, 2))
    places = np.where(np.isnan(places), np.random.default_rng(0).random(places.shape), places)
    return (places * np.subtract(size, side)).astype(int)


def measure_patch(
    model: jp.Classifier, recipe: PatchRecipe, patch: jp.Patch, test: Photographs
) -> dict[str, Json]:
    """Paste a patch on the photographs, and measure the attack and the defence.

    Boxes and scores count only in the trials in which the patch works. A miss has an IoU of 0.
    """
    count = len(test.labels)
    size = test.images.shape[1:3]
    try_patch = partial(jp.try_patch, model, max_angle=recipe.max_angle, key=recipe.target)
    anywhere = try_patch(test.images, patch)
    corners = _border_corners(size, recipe.size)
    border = try_patch(test.images[-AT_THE_BORDER:], patch, corners=corners)
    trial = jax.tree.map(lambda *parts: np.concatenate(parts), anywhere, border)
    labels = np.concatenate([test.labels, test.labels[-AT_THE_BORDER:]])
    works = trial.success

    def accuracy(images: AnyArray) -> float:
        return float((np.asarray(model(images)).argmax(1) == labels).mean())

    ours = jax.device_get(jp.remove_patch(model, trial.patched))
    holes = box_masks(trial.box, size, np)
    row = {
        "success": works[:count].mean(),
        "success at the border": works[count:].mean(),
        "found": ours.found[works].mean(),
        "iou": overlap(ours.box, trial.box)[works].mean(),
        "success despite the defence": (ours.predictions == recipe.target).mean(),
        "accuracy attacked": (trial.predictions == labels).mean(),
        "accuracy defended": (ours.predictions == labels).mean(),
        "accuracy true box": accuracy(jp.fill_holes(trial.patched, holes)),
    }
    if recipe.size == DEFAULT_SIDE and recipe.group == "square":
        lossy = jax.device_get(jp.remove_patch(model, as_jpeg(trial.patched[:SUBSET], quality=75)))
        still_works = lossy.input_logits.argmax(1) == recipe.target
        row |= {
            "success as JPEG": still_works.mean(),
            "found as JPEG": lossy.found[still_works].mean(),
        }
    return {name: float(value) for name, value in row.items()}


def measure_photographed(
    model: jp.Classifier, patch: jp.Patch, test: Photographs
) -> dict[str, Json]:
    """Measure a patch as a camera shows it. It is found if the box has an IoU over a half."""
    images, boxes = photographed(model, test.images, patch)
    defence = jax.device_get(jp.remove_patch(model, images))
    before = defence.input_logits.argmax(1)
    works = before == patch.target
    return {
        "success": float(works.mean()),
        "found": float((overlap(defence.box, boxes) > 0.5)[works].mean()),
        "accuracy attacked": float((before == test.labels).mean()),
        "accuracy defended": float((defence.predictions == test.labels).mean()),
    }


def with_several(
    images: np.ndarray, patches: Sequence[jp.Patch], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Paste `count` patches, drawn with replacement, on each image so that none overlap.

    Returns the images and the (N, count, 4) boxes.
    """
    random, size = np.random.default_rng(count), np.array(images.shape[1:3])
    patched, all_boxes = images.copy(), []
    for image in patched:
        chosen = [patches[index] for index in random.integers(0, len(patches), count)]
        sides = np.array([patch.mask.shape for patch in chosen])
        while True:
            corners = random.integers(0, size[None] - sides + 1)
            boxes = np.hstack([corners, corners + sides])
            if box_masks(boxes, image.shape, np).sum(0).max() == 1:
                break
        for patch, (top, left, bottom, right) in zip(chosen, boxes, strict=True):
            is_opaque = np.asarray(patch.mask)[..., None] > 0
            np.copyto(image[top:bottom, left:right], patch.pixels, where=is_opaque)
        all_boxes.append(boxes)
    return patched, np.array(all_boxes)


def measure_several(
    model: jp.Classifier, patches: Sequence[jp.Patch], count: int, test: Photographs
) -> dict[str, Json]:
    """Measure several patches in each image. A patch is found if 90% of its pixels are filled."""
    images, boxes = with_several(test.images, patches, count)
    defence = jax.device_get(jp.remove_patch(model, images))
    size = images.shape[1:3]
    pasted = box_masks(boxes, size, np) & (images != test.images).any(3)[:, None]
    filled = union_mask(defence.boxes, size, np)[:, None]
    is_found = (pasted & filled).sum((2, 3)) >= 0.9 * pasted.sum((2, 3))
    holes = union_mask(boxes, size, np)
    true_fill = np.asarray(model(jp.fill_holes(images, holes))).argmax(1)
    return {
        "found": float(is_found.mean()),
        "all found": float(is_found.all(1).mean()),
        "boxes": float((defence.boxes[..., 2] > 0).sum(1).mean()),
        "accuracy attacked": float((defence.input_logits.argmax(1) == test.labels).mean()),
        "accuracy defended": float((defence.predictions == test.labels).mean()),
        "accuracy true boxes": float((true_fill == test.labels).mean()),
    }


def harmless(images: np.ndarray, side: int = DEFAULT_SIDE) -> dict[str, AnyArray]:
    """Make images that could raise a false alarm, by their description.

    They are photographs with a square that was not optimised, and a texture that fills the frame.
    """
    count, height, width, _ = images.shape
    random = np.random.default_rng(0)
    corners = random.integers(0, min(height, width) - side, (count, 2))
    squares = {
        "a square of another photograph": np.roll(images, 1, 0)[:, 80 : 80 + side, 80 : 80 + side],
        "a square of noise": random.random((count, side, side, 3)),
    }
    return {
        **{name: jp.apply_patch(images, square, corners) for name, square in squares.items()},
        "a photograph shrunk and tiled 4 × 4": np.tile(images[:, ::4, ::4], (1, 4, 4, 1)),
    }


def measure_clean(model: jp.Classifier, test: Photographs) -> dict[str, Json]:
    """Measure what the defence does to images without an adversarial patch."""
    ours = jp.remove_patch(model, test.images)
    blurred = through_lens(test.images)
    others = harmless(test.images[:SUBSET]).items()
    return {
        "touched": float(ours.found.mean()),
        "touched through a lens": float(jp.remove_patch(model, blurred).found.mean()),
        "accuracy": float((ours.input_logits.argmax(1) == test.labels).mean()),
        "accuracy defended": float((ours.predictions == test.labels).mean()),
        **{name: float(jp.remove_patch(model, images).found.mean()) for name, images in others},
    }


def _report(title: str, row: dict[str, Json]) -> None:
    print(f"{title}:", ", ".join(f"{name} {value:.3f}" for name, value in row.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.patch_defence", description=__doc__)
    parser.add_argument("images", type=Path, help="ImageNet photographs, with a labels.csv")
    parser.add_argument("--models", nargs="+", default=["resnet18.a1_in1k"])
    parser.add_argument("--out", type=Path, default=Path("runs/patch-defence"))
    options = parser.parse_args()
    for name in options.models:
        print(name)
        model = tb.load(name)
        training, test = halves(options.images, model)
        patch_of = partial(trained, model=model, images=training.images, folder=options.out / name)
        _report("clean", measure_clean(model, test))
        for recipe in ADAPTIVE + RECIPES:
            _report(recipe.name, measure_patch(model, recipe, patch_of(recipe), test))
        for recipe in ORDINARY[-1], PRINTABLE:
            _report(f"{recipe.name}, camera", measure_photographed(model, patch_of(recipe), test))
        for count in (2, 3):
            patches = list(map(patch_of, ORDINARY))
            _report(f"{count} patches", measure_several(model, patches, count, test))


if __name__ == "__main__":
    main()
