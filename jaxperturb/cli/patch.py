"""`jaxperturb patch`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from jaxperturb.attack.patch import Patch, patch_sides, train_patch
from jaxperturb.classes import check_classes
from jaxperturb.classifier import Classifier
from jaxperturb.cli.attack_options import with_defaults
from jaxperturb.cli.common import (
    FitOption,
    Inputs,
    Out,
    Overwrite,
    ProgressBar,
    Run,
    Seed,
    class_argument,
)
from jaxperturb.cli.model_options import ModelOptions, parse_numbers, with_model_options
from jaxperturb.defend.defended import defended
from jaxperturb.io.inputs import Input
from jaxperturb.io.patch_job import PatchJob
from jaxperturb.io.patches import load_patch
from jaxperturb.io.runner import read_inputs

# Training holds its images in memory, and the default steps draw only twice this many.
DEFAULT_MOST_TRAINING_IMAGES = 1024


def _training(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Training")


def _training_images(
    inputs: list[Input], model: Classifier, count: int | None, seed: int, fit: Any
) -> dict[str, np.ndarray]:
    """A seeded choice, by name. Files that cannot be read are reported with the others later."""
    count = count or min(len(inputs) // 2, DEFAULT_MOST_TRAINING_IMAGES)
    if not 0 < count < len(inputs):
        raise ValueError(
            f"A universal patch needs images to train on and others to try it on, and there are "
            f"{len(inputs)}. Give more, a lower --train-images, or --corner for one patch an image."
        )
    chosen = [inputs[i] for i in np.random.default_rng(seed).permutation(len(inputs))[:count]]
    loaded = zip(chosen, read_inputs(chosen, model, fit and fit.value), strict=True)
    if images := {item.name: image for item, image in loaded if isinstance(image, np.ndarray)}:
        return images
    raise ValueError("None of the images chosen for training could be read.")


@with_model_options
def patch(
    source: ModelOptions,
    inputs: Inputs,
    target: Annotated[str | None, typer.Option(help="A class index or name to aim at.")] = None,
    saved: Annotated[
        Path | None, typer.Option("--patch", help="Try this PNG, instead of training one.")
    ] = None,
    corner: Annotated[
        str | None, typer.Option(help="ROW,COLUMN: each image gets its own patch for that place.")
    ] = None,
    max_angle: Annotated[float, typer.Option(help="Turn it by up to these degrees.")] = 0,
    scales: Annotated[str, typer.Option(help="The least and most that it is scaled by.")] = "1,1",
    against_defence: Annotated[
        bool, typer.Option("--defended", help="Attack the model behind `jaxperturb defend`.")
    ] = False,
    out: Out = None,
    overwrite: Overwrite = False,
    fit: FitOption = None,
    seed: Seed = 0,
    size: Annotated[int | None, _training("The side. By default 66 of every 224 pixels.")] = None,
    shape: Annotated[str | None, _training("square (the default) or round.")] = None,
    smoothness: Annotated[float | None, _training("The weight of roughness, such as 60.")] = None,
    stealth: Annotated[float | None, _training("With --defended, the weight of hiding.")] = None,
    steps: Annotated[int | None, _training("Updates, by default 500.")] = None,
    batch_size: Annotated[int | None, _training("Images in each update, by default 4.")] = None,
    lr: Annotated[float | None, _training("Adam's first rate.")] = None,
    train_images: Annotated[
        int | None, _training("How many images to train on. By default half, up to 1,024.")
    ] = None,
) -> None:
    """Train a patch that makes the model see one class, and try it on images it has not seen."""
    names = "size", "shape", "smoothness", "stealth", "steps", "batch_size", "lr"
    given = {name: value for name, value in locals().items() if name in names}
    if saved and any(value is not None for value in (*given.values(), train_images)):
        raise ValueError("--patch takes a finished patch, so no option of training applies.")
    if not saved and target is None:
        raise ValueError("Give --target, or a finished patch with --patch.")
    placing: dict[str, Any] = {
        "corners": corner and parse_numbers("corner", corner, int, "10,140"),
        "max_angle": max_angle,
        "scales": parse_numbers("scales", scales, float, "0.8,1.2"),
        "key": seed,
    }
    run = Run("patch", inputs, out, overwrite)
    model = source.load()
    model = defended(model) if against_defence else model
    goal, training = None, {} if saved else with_defaults(train_patch, **given)
    if target is not None:
        classes = model.class_count(), model.class_names
        goal = int(check_classes("--target", class_argument(target), 1, *classes)[0])
    if not saved:
        training["size"] = patch_sides(size, (model.input_shape or ())[:2])
    train: Any = partial(train_patch, model, target=goal, **training, **placing)

    seen: dict[str, np.ndarray] = {}
    found: Patch | Any = load_patch(saved, goal) if saved else train
    if not saved and not corner:
        seen = _training_images(run.inputs, model, train_images, seed, fit)
        with ProgressBar("train") as bar:
            found = train(np.stack(list(seen.values())), progress=bar.advanced)
    settings = {
        "command": "patch",
        "target": target,
        "patch": saved and str(saved),
        "defended": against_defence,
        "train_images": len(seen),
        "seed": seed,
        **training,
        **{name: value for name, value in placing.items() if name != "key"},
        "model": source.describe(),
    }
    run.execute(PatchJob(model, settings, placing, found, set(seen)), model, fit)
