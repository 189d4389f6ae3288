"""The table for choosing a patch defence: its accuracy, clean and attacked, and its time.

Each photograph gets patches of its own, which aim at the likeliest wrong class. The photographs
are from the second half of the folder.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.adaptive_patches import against_masking, against_removal
from benchmarks.certificates import timed
from benchmarks.photographs import Photographs, halves
from benchmarks.tables import print_table
from jaxperturb.types import AnyArray

HEADER = "Defence", "Clean", "Ordinary patch", "Adaptive patch", "Certified", "ms an image"
SIZE = 66


def rows_for(model: jp.Classifier, test: Photographs, masks: int, steps: int) -> list[list[str]]:
    images, labels = test.images, test.labels
    certificate = jax.device_get(jp.certify_patch(model, images, labels, size=SIZE, masks=masks))
    is_label = np.arange(model.class_count())[None] == labels[:, None]
    targets = np.where(is_label, -np.inf, certificate.input_logits).argmax(1)
    room = np.subtract(images.shape[1:3], SIZE) + 1
    corners = np.random.default_rng(0).integers(0, room, (len(images), 2), np.int32)

    patches = jp.train_patch(model, images, targets, size=SIZE, corners=corners, steps=steps)
    ordinary = np.asarray(jp.try_patch(model, images, patches, corners=corners).patched)
    faint = against_removal(model, images, targets, corners, SIZE, steps)
    # The others are certified, or wrong without an attack.
    is_open = ~certificate.certified & (certificate.predictions == labels)
    aimed = np.where(np.reshape(certificate.certified, (-1, 1, 1, 1)), ordinary, images)
    aimed[is_open] = against_masking(
        model, certificate[is_open], targets[is_open], masks, 2 * steps
    )

    def row(
        name: str, classify: Callable[[AnyArray], AnyArray], adaptive: AnyArray, is_proved: bool
    ) -> list[str]:
        under_attack = [classify(attacked) for attacked in (ordinary, adaptive)]
        clean, seconds = timed(partial(classify, images))
        hits = [np.asarray(logits).argmax(1) == labels for logits in (clean, *under_attack)]
        if is_proved and not np.all(hits, 0)[certificate.certified].all():
            raise AssertionError("A certified image was turned.")
        # An attacker may also leave the image alone, and one who adapts takes what works.
        survivors = np.logical_and.accumulate(hits).mean(1)
        proved = certificate.certified.mean() if is_proved else 0
        percentages = [f"{100 * value:.0f}" for value in (*survivors, proved)]
        return [name, *percentages, f"{1000 * seconds / len(labels):,.0f}"]

    def removal(preset: str) -> Callable[[AnyArray], AnyArray]:
        return lambda images: jp.remove_patch(model, images, preset=preset).logits

    return [
        row("None", model, faint, False),
        row("Published removal", removal("published"), faint, False),
        row("Our removal", removal("default"), faint, False),
        row("Double masking", jp.DoubleMasking(SIZE, masks)(model), aimed, True),
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.patch_choice", description=__doc__)
    parser.add_argument("images", type=Path, help="ImageNet photographs, with a labels.csv")
    parser.add_argument("--model", default="resnet50.a1_in1k")
    parser.add_argument("--count", type=int, help="the number of photographs")
    parser.add_argument("--steps", type=int, default=10, help="for training each patch")
    parser.add_argument("--masks", type=int, default=3)
    options = parser.parse_args()
    model = tb.load(options.model)
    _, test = halves(options.images, model)
    print_table(HEADER, rows_for(model, test.first(options.count), options.masks, options.steps))


if __name__ == "__main__":
    main()
