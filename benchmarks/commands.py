"""Every method with its defaults, as a call and as a whole command, on one image and on many."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from inspect import signature
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import jaxperturb as jp
from benchmarks.first_result import PROGRAM, first_and_again, time_command
from benchmarks.measure import timed
from benchmarks.workload import Workload
from jaxperturb import registry

TARGET = 859  # ImageNet's toaster
PATCH_STEPS = 100


class Setup(NamedTuple):
    """A network that no kernel was tuned on, its input's side, and how many images are many."""

    model: str
    side: int
    many: int


SETUPS = Setup("resnet10t", 32, 32), Setup("lcnet_100", 224, 4)


def _attack(name: str) -> Callable[..., object]:
    method = registry.load_method(name, registry.ATTACKS)
    if name == "fool":
        return partial(method, targets=TARGET, quantize=True)
    # The command rounds to 8 bits in the attacks that can.
    rounding = {"quantize": True} if "quantize" in signature(method).parameters else {}
    return partial(method, labels=None, **rounding)


def _evaluate(model: jp.Classifier, images: np.ndarray) -> object:
    return jp.robustness(model, images, model(images).argmax(1))


def _patch_each(model: jp.Classifier, images: np.ndarray) -> object:
    corners = np.full((len(images), 2), 4)
    return jp.train_patch(model, images, TARGET, corners=corners, steps=PATCH_STEPS)


def methods() -> dict[str, Callable[..., object]]:
    """Return each command's arguments, and the call that does the same work."""
    calls: dict[str, Callable[..., object]] = {}
    for name in registry.EXPLAINERS:
        calls[f"explain --method {name}"] = registry.load_method(name, registry.EXPLAINERS)
    for name in registry.ATTACKS:
        target = f" --target {TARGET}" if name == "fool" else ""
        calls[f"attack --method {name}{target}"] = _attack(name)
    calls["evaluate"] = _evaluate
    calls[f"patch --target {TARGET} --corner 4,4 --steps {PATCH_STEPS}"] = _patch_each
    calls["defend"] = jp.remove_patch
    calls["defend --method certified"] = jp.certify_patch
    return calls


@cache
def _workload(setup: Setup) -> Workload:
    return Workload(setup.model, random_weights=True, size=(setup.side, setup.side))


def _save_inputs(model: jp.Classifier, images: np.ndarray, folder: Path) -> list[object]:
    """Write the model, the images and their labels, and return the arguments that name them."""
    jp.save_model(model, folder / "model.safetensors")
    (folder / "images").mkdir()
    lines = ["file,label"]
    for number, label in enumerate(np.asarray(model(images)).argmax(1)):
        Image.fromarray(images[number]).save(folder / f"images/{number}.png")
        lines.append(f"{number}.png,{label}")
    (folder / "labels.csv").write_text("\n".join(lines))
    labels = "--labels", folder / "labels.csv"
    return [folder / "images", *labels, "--model", folder / "model.safetensors"]


def time_method(command: str, setup: Setup) -> list[float]:
    """Return five times in seconds.

    They are one image's compiled call, first command and repeated command, and then the compiled
    call and the first command of many images.
    """
    workload, seconds = _workload(setup), []
    for count in 1, setup.many:
        images = np.round(255 * workload.images(count)).astype(np.uint8)
        call = partial(methods()[command], workload.model, images)
        call()  # compiles
        seconds.append(timed(call)[0])
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            arguments = *command.split(), *_save_inputs(workload.model, images, folder)
            if count == 1:
                seconds += first_and_again(*arguments)
            else:
                run = *PROGRAM, *arguments, "--out", folder / "out"
                seconds.append(time_command(*run, cache=folder / "cache"))
    return seconds
