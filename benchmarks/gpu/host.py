"""The host's own time for each image, under a card's schedule. It needs no card.

Each call runs once for real, and what its compiled programs return is kept. It then runs again
with programs that return that at once. What remains is the host's work, on all its threads.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from unittest.mock import patch

import jax
import numpy as np
import torch
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.gpu.emulation import as_gpu, counting_traffic
from benchmarks.tables import print_table
from jaxperturb.runtime import compilation, transfers
from jaxperturb.runtime.compilation import Program
from jaxperturb.types import PyTree

SHAPE = 224, 224, 3
# The chunk that ResNet-18 gets on an H100.
CHUNK = 256
CALLS: dict[str, Callable[[jp.Classifier, np.ndarray], object]] = {
    "`model(images)`": lambda model, images: model(images),
    "`grad_cam`": lambda model, images: jp.grad_cam(model, images, layer="1"),
    "`pgd`, where images fall at once": lambda model, images: jp.pgd(model, images, eps=0.1),
}


def cheap_model() -> jp.Classifier:
    """A network with ResNet-18's input, last map and classes, and almost no arithmetic."""
    torch.manual_seed(0)
    layers = nn.Upsample(7), nn.Conv2d(3, 8, 1), nn.Flatten(), nn.Linear(8 * 7 * 7, 1000)
    return tb.convert(nn.Sequential(*layers), SHAPE, mean=0.5, std=0.01)


class Tape:
    """Records what programs return in a first run, and plays it back in the later ones."""

    def __init__(self) -> None:
        self._results: list[PyTree] = []
        self._playing: Iterator[PyTree] | None = None

    def rewind(self) -> None:
        self._playing = iter(self._results)

    def _through(self, program: Program) -> Program:
        def call(*args: PyTree, **static: object) -> PyTree:
            jax.block_until_ready(args)  # so that every upload is finished, and counted
            if self._playing:
                return next(self._playing)
            self._results.append(jax.block_until_ready(program(*args, **static)))
            return self._results[-1]

        return call

    @contextmanager
    def inserted(self) -> Iterator[None]:
        compile_for = compilation.compile_for
        small = {name: self._through(getattr(transfers, name)) for name in ("_decode", "_piece")}

        def compile_and_wrap(*args: PyTree, **keywords: PyTree) -> Program:
            return self._through(compile_for(*args, **keywords))

        with (
            patch.object(compilation, "compile_for", compile_and_wrap),
            patch.multiple(transfers, **small),  # type: ignore[call-overload]
        ):
            yield


def host_seconds(call: Callable[[], object], repeats: int) -> float:
    """The median processor time of a call whose programs cost nothing."""
    tape, seconds = Tape(), []
    with tape.inserted():
        call()
        for _ in range(repeats):
            tape.rewind()
            started = time.process_time()
            jax.block_until_ready(call())
            seconds.append(time.process_time() - started)
    return median(seconds)


def measured_row(name: str, model: jp.Classifier, images: np.ndarray, repeats: int) -> list[str]:
    with counting_traffic() as traffic:
        seconds = host_seconds(lambda: CALLS[name](model, images), repeats)
    as_floats = (1 + repeats) * 4 * images.size
    moved = [f"{count / as_floats:.2f}" for count in (traffic.up, traffic.down)]
    return [name, str(images.dtype), f"{1000 * seconds / len(images):.2f}", *moved]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.host", description=__doc__)
    parser.add_argument("--count", type=int, default=4 * CHUNK, help="how many images")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args(argv)
    jax.config.update("jax_platforms", "cpu")
    levels = np.random.default_rng(0).integers(0, 256, (options.count, *SHAPE), np.uint8)
    with as_gpu(largest_chunk=CHUNK):
        model = cheap_model()
        rows = [
            measured_row(name, model, images, options.repeats)
            for images in (levels / np.float32(255), levels)
            for name in CALLS
        ]
    print_table(["Call", "Images", "Host, ms", "Uploads", "Downloads"], rows)


if __name__ == "__main__":
    main()
