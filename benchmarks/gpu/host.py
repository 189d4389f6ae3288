"""The host's own time for each image, under a card's schedule. It needs no card.

Each call runs once for real, and what its compiled programs return is kept. It then runs again
with programs that return that at once. What remains is the host's work, on all its threads.
Each upload is copied once into a buffer that is used again and again, and each download once into
fresh memory.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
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
        self._staging = np.ones(4 * CHUNK * prod(SHAPE), np.uint8)

    def rewind(self) -> None:
        self._playing = iter(self._results)

    def _through(self, program: Program) -> Program:
        def call(*args: PyTree, **static: object) -> PyTree:
            if self._playing:
                return next(self._playing)
            self._results.append(jax.block_until_ready(program(*args, **static)))
            return self._results[-1]

        return call

    @contextmanager
    def inserted(self) -> Iterator[None]:
        compile_for = compilation.compile_for
        send, start_copy = self._through(transfers._send), transfers._start_copy

        def staged_send(device: jax.Device, array: np.ndarray) -> PyTree:
            np.copyto(self._staging[: array.nbytes].view(array.dtype).reshape(array.shape), array)
            return send(device, array)

        def copied_back(array: jax.Array, count: int) -> list[np.ndarray]:
            return [np.array(piece) for piece in start_copy(array, count)]

        def compile_and_wrap(*args: PyTree, **keywords: PyTree) -> Program:
            return self._through(compile_for(*args, **keywords))

        with (
            patch.object(compilation, "compile_for", compile_and_wrap),
            patch.object(transfers, "_piece", self._through(transfers._piece)),
            patch.multiple(transfers, _send=staged_send, _start_copy=copied_back),
        ):
            yield


def measured_row(name: str, model: jp.Classifier, images: np.ndarray, repeats: int) -> list[str]:
    """The median processor time of a call, and its traffic in float32 images, for each image."""
    tape, seconds = Tape(), []
    with tape.inserted():
        with counting_traffic() as traffic:
            CALLS[name](model, images)
        for _ in range(repeats):
            tape.rewind()
            started = time.process_time()
            jax.block_until_ready(CALLS[name](model, images))
            seconds.append(time.process_time() - started)
    moved = [f"{count / (4 * images.size):.2f}" for count in (traffic.up, traffic.down)]
    return [name, str(images.dtype), f"{1000 * median(seconds) / len(images):.2f}", *moved]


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
