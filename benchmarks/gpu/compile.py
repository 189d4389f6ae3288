"""Compiles every method for an H100 without a card, and prints what the compiler has made.

The figures are counts, not times. They are for one step, or for a method without steps one call.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax import Array

import jaxperturb as jp
from benchmarks.gpu import h100
from benchmarks.gpu.kernels import launched, moved
from benchmarks.tables import print_table
from benchmarks.training import BATCH, network_of
from benchmarks.workload import Workload
from jaxperturb import registry
from jaxperturb.engine.declaration import declaration_of
from jaxperturb.model.precision import multiplying_in
from jaxperturb.runtime import compilation
from jaxperturb.training import epochs
from jaxperturb.types import PyTree

MODELS = "resnet18", "resnet50", "vit_base_patch16_224"
NETWORKS = "resnet18-3", "vgg16-3-1-3"
HEADER = (
    "Method",
    "Images",
    "Kernels",
    "Products",
    "MB in products",
    "MB outside",
    "Scratch, MB",
    "Scatters",
    "Host asked",
)
# What ResNet-18's PixelMask step must stay within: MB outside products, and in bfloat16 in all.
MOST_MB_OUTSIDE, MOST_MB_IN_BFLOAT16 = 36, 50
MOST_QUESTIONS = 1 / 8
_KINDS = "product", "other", "scatter"

Job = Callable[[jp.Classifier, np.ndarray], object]


class Counts(NamedTuple):
    """One step's launches, and its megabytes for each image in the network."""

    images: int
    kernels: float
    products: float
    in_products: float
    outside: float
    scratch: float
    scatters: float
    questions: float

    def cells(self) -> list[str]:
        launches = [f"{count:.0f}" for count in (self.images, self.kernels, self.products)]
        sizes = [f"{size:.1f}" for size in (self.in_products, self.outside, self.scratch)]
        return [*launches, *sizes, f"{self.scatters:.0f}", f"{self.questions:.3g}"]


def count_main_program(programs: Sequence[h100.Compiled], images: int | None = None) -> Counts:
    """Count the method's own program, or else the classifier's. By default it tells `images`."""
    own = [program for program in programs if program.name != "predict_chunk"]
    steps = [(program, program.step_kernels()) for program in own or programs]
    program, kernels = max(steps, key=lambda step: launched(step[1], "product"))
    images = images or program.images
    return Counts(
        images,
        launched(kernels, *_KINDS),
        launched(kernels, "product"),
        moved(kernels, "product") / images / 1e6,
        moved(kernels, "other", "scatter") / images / 1e6,
        program.scratch / images / 1e6,
        launched(kernels, "scatter"),
        launched(kernels, "question"),
    )


@jax.jit
def _sgd_step(model: jp.Classifier, images: Array, labels: Array) -> PyTree:
    def loss(model: jp.Classifier) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(images), labels).mean()

    with multiplying_in("tf32"):
        gradient = jax.grad(loss)(model)
    return jax.tree.map(lambda weight, slope: weight - 0.1 * slope, model, gradient)


def _training_step(model: jp.Classifier, images: np.ndarray) -> None:
    """A step of SGD on the converted model's own weights, as a user would write it."""
    batch = images[:BATCH] / np.float32(255)
    compilation.compile_for(_sgd_step, model, batch, np.zeros(len(batch), np.int32))


def _registered(name: str, model: jp.Classifier, images: np.ndarray) -> object:
    method = declaration_of(registry.load_method(name))
    # The programs return zeros, which leave class 0 ahead. Aiming at class 1 keeps `fool` at work.
    return method.call(model, images, 1 if method.always_targeted else None)


JOBS: dict[str, Job] = {
    "logits": lambda model, images: model(images),
    **{name: partial(_registered, name) for name in registry.all_methods()},
    "pixel-mask-bfloat16": lambda model, images: jp.pixel_mask(model.with_bfloat16(), images),
    "scores": lambda model, images: jp.score_maps(model, images, images[..., 0]),
    "patch": lambda model, images: jp.train_patch(model, images, 1, max_angle=20),
    "training": _training_step,
}


def count_model(name: str, jobs: Sequence[str]) -> Iterator[tuple[str, Counts]]:
    """Compile the jobs for a full chunk of images, with random weights."""
    with h100.compiling() as programs:
        model = Workload(name, random_weights=True).model
        shape = model.input_shape or ()
        images = np.zeros((model.capacity(shape).batch, *shape), np.uint8)
        for job in jobs:
            programs.clear()
            JOBS[job](model, images)
            yield job, count_main_program(programs)


def count_network(name: str) -> Counts:
    """Compile a step of `jp.train`, for a network such as vgg16-3-1-3."""
    with h100.compiling() as programs:
        network = network_of(name)
        data = jp.Dataset(np.zeros((BATCH, *network.input_shape), np.uint8), np.arange(BATCH) % 10)
        start = jp.Training.start(network)
        epochs.Epochs(start, data, jp.Recipe(batch_size=BATCH)).run(start.state, 0, None)
        return count_main_program(programs, BATCH)


def missed_limits(job: str, counts: Counts) -> list[str]:
    """Say in which ways a step on ResNet-18 has become worse than it may be."""
    if not job.startswith("pixel-mask"):
        return []
    is_too_large = counts.outside > MOST_MB_OUTSIDE
    if job == "pixel-mask-bfloat16":
        is_too_large = counts.in_products + counts.outside > MOST_MB_IN_BFLOAT16
    faults = {
        "moves too many bytes": is_too_large,
        "has a scatter": counts.scatters > 0,
        "asks the host too often": counts.questions > MOST_QUESTIONS,
    }
    return [f"{job} {fault}." for fault, is_there in faults.items() if is_there]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.compile", description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS, help="names for torch_bridge.load")
    parser.add_argument("--methods", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--networks", nargs="*", default=NETWORKS, help="those of jaxperturb train")
    options = parser.parse_args(argv)
    h100.start_without_card()
    print(f"Compiled for an {h100.card().device_kind} by JAX {jax.__version__}.\n")
    faults = []
    for name in options.models:
        counted = dict(count_model(name, options.methods))
        print(f"{name}:\n")
        print_table(HEADER, ([job, *counts.cells()] for job, counts in counted.items()))
        if name == "resnet18":
            faults += [fault for item in counted.items() for fault in missed_limits(*item)]
    if options.networks:
        print("A step of jaxperturb train:\n")
        print_table(HEADER, ([name, *count_network(name).cells()] for name in options.networks))
    if faults:
        raise SystemExit("On ResNet-18, " + " ".join(faults))


if __name__ == "__main__":
    main()
