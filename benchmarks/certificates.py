"""Certified accuracy against a patch, and its time beside a PyTorch that fills the whole table.

The photographs are taken from the second half of the folder first, and then from the first.
"""

import argparse
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
import torch
from torch import Tensor, nn

import jaxperturb as jp
from benchmarks.photographs import halves
from benchmarks.tuning import VARIANTS
from benchmarks.workload import Workload
from jaxperturb.viz.wording import rate
from torch_bridge import reference

Returned = TypeVar("Returned")
# Each divides the 45 or 666 entries of a table, so that `torch.compile` sees one shape.
_PEER_BATCHES = 3, 9


def timed(call: Callable[[], Returned]) -> tuple[Returned, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


@torch.no_grad()
def fastest_form(module: nn.Module, image: Tensor) -> tuple[str, nn.Module, int]:
    """Try each tuned form of the module with each size of batch, and return the fastest."""
    forms = {name: tune(module, image) for name, tune in VARIANTS.items()}

    def seconds_per_image(choice: tuple[str, int]) -> float:
        name, batch = choice
        images = image.repeat(batch * (16 if image.is_cuda else 1), 1, 1, 1)
        times = [timed(lambda: forms[name](images).cpu())[1] for _ in range(4)]
        return min(times) / len(images)

    name, batch = min(product(forms, _PEER_BATCHES), key=seconds_per_image)
    return name, forms[name], batch * (16 if image.is_cuda else 1)


def peer_seconds(workload: Workload, ours: jp.Certificate, masks: int) -> float:
    """Return PyTorch's time for an image, once its certificates are seen to equal ours."""
    pixels = workload.tensor(np.asarray(ours.images))
    name, module, batch = fastest_form(workload.module, pixels[:1])
    fill = torch.tensor(workload.model.mean, device=pixels.device)
    tables, seconds = timed(
        lambda: reference.mask_table(module, pixels, fill, ours.size[0], masks, batch).cpu()
    )
    certified = (tables.numpy() == np.asarray(ours.labels)[:, None, None]).all((1, 2))
    predictions = [reference.double_masking(table) for table in tables]
    if (certified != ours.certified).any() or predictions != ours.predictions.tolist():
        raise AssertionError("PyTorch's certificates or predictions differ; not timing it.")
    print(f"PyTorch agrees on {len(tables)} images: {name}, in batches of {batch}.")
    return seconds / len(tables)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.certificates", description=__doc__)
    parser.add_argument("images", type=Path, help="ImageNet photographs, with a labels.csv")
    parser.add_argument("--model", default="resnet50.a1_in1k")
    parser.add_argument("--count", type=int, help="the number of photographs")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--masks", type=int, default=6)
    parser.add_argument("--peer-count", type=int, default=0, help="how many PyTorch takes too")
    options = parser.parse_args()
    workload = Workload(options.model, random_weights=False)
    model = workload.model
    first, second = halves(options.images, model)
    images = np.concatenate([second.images, first.images])[: options.count]
    labels = np.concatenate([second.labels, first.labels])[: options.count]

    _, first_call = timed(lambda: jp.certify_patch(model, images[:1], masks=1))
    found, seconds = timed(
        lambda: jp.certify_patch(model, images, labels, size=options.size, masks=options.masks)
    )
    found, count = jax.device_get(found), len(labels)
    for name, hits in {
        "Clean": found.input_logits.argmax(1) == labels,
        "Defended": found.predictions == labels,
        "Certified": found.certified,
    }.items():
        print(f"{name}: {rate(int(hits.sum()), count, 'images')}")
    whole_table = options.masks**2 * (options.masks**2 + 1) // 2
    less_work = whole_table / found.passes.mean()
    print(
        f"{seconds / count:.2f} s an image, after a first call of {first_call:.0f} s. "
        f"{found.passes.mean():.1f} of {whole_table} passes an image, and "
        f"{found.passes[~found.certified].mean():.1f} for one that is not certified.",
        flush=True,
    )
    if options.peer_count:
        theirs = peer_seconds(workload, found[: options.peer_count], options.masks)
        ratio = theirs / (seconds / count)
        print(
            f"PyTorch: {theirs:.2f} s an image. We are {ratio:.2f}x: {less_work:.2f}x from "
            f"stopping early, and {ratio / less_work:.2f}x from the kernels."
        )


if __name__ == "__main__":
    main()
