"""The steps of `jaxperturb train`: settle the settings, train into a folder, attack the best."""

import time
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import typer

from jaxperturb.attack.robustness import joined, robustness, without_examples
from jaxperturb.cli.introduction import class_list, introduce
from jaxperturb.cli.terminal import ProgressBar, console
from jaxperturb.cli.train_data import (
    CONVENTIONS,
    PROTOCOLS,
    Conventions,
    a_tenth,
    known_name,
    load_data,
)
from jaxperturb.gabor.network import GaborNetwork
from jaxperturb.io.datasets import Dataset
from jaxperturb.io.layout import BEST, LAST
from jaxperturb.io.training_data import channel_statistics
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs import curves
from jaxperturb.runtime.chunks import share_of
from jaxperturb.training.epochs import Recipe, Training, blocks, check_data, score, train
from jaxperturb.training.folder import LOG, TrainFolder, read_log
from jaxperturb.viz.wording import aligned, as_typed
from torch_bridge import load_checkpoint, save_checkpoint

_KERNELS = ("kernels1", "kernels2", "kernels3")
DEFAULTS: dict[str, Any] = {
    "dataset": "cifar100",
    "data": None,
    **dict.fromkeys(["labels", "label_column", "limit", "pixel_range"]),
    "input_shape": (),
    "arch": "vgg16",
    **dict.fromkeys(_KERNELS, 0),
    "orientations": 8,
    **asdict(Recipe()),
    "augment": None,
    "select_on": "holdout",
    "holdout": None,
    "attack": "auto",
    "attack_images": None,
    "eps": None,
}
_PLOT_SECONDS = 60


def _resumed(
    path: Path, given: Mapping[str, Any], trust_code: bool
) -> tuple[Training, dict[str, Any]]:
    """The run in a checkpoint, and its settings. Its network cannot change."""
    run, settings = load_checkpoint(path, trust_code=trust_code)
    network = run.network
    fixed = {"arch": network.name, **dict(zip(_KERNELS, (*network.families, 0), strict=False))}
    fixed |= {"orientations": network.orientations} if network.gabor_layers else {}
    for name in (name for name in fixed if given.get(name, fixed[name]) != fixed[name]):
        raise ValueError(f"{path} has --{name} {fixed[name]}, not {given[name]}.")
    if not settings:
        # The authors' runs have trained on all images, and have their log in a file beside them.
        settings = {"select_on": "test"}
        if (log := path.with_name(LOG)).is_file():
            run = replace(run, log=tuple(read_log(log)[: run.epochs]))
    return run, {**settings, **fixed, "input_shape": network.input_shape}


class TrainRun:
    """Everything is checked here, before the folder is touched."""

    def __init__(self, given: Mapping[str, Any], resume: Path | None, trust_code: bool) -> None:
        run, stored = _resumed(resume, given, trust_code) if resume else (None, {})
        self.settings = settings = {**DEFAULTS, **stored, **given}
        usual = CONVENTIONS.get(known_name(settings["dataset"]) or "", Conventions())
        settings["augment"] = settings["augment"] or usual.augment
        settings["eps"] = settings["eps"] or usual.eps
        self.recipe = Recipe(**{field.name: settings[field.name] for field in fields(Recipe)})

        self.data, self.test = load_data(settings)
        classes = (
            len(self.data.class_names or ())
            or int(max(self.data.labels.max(), self.test.labels.max())) + 1
        )
        settings["input_shape"] = self.data.images.shape[1:]
        self.data, self.valid = self.data.sample(settings["limit"], self.recipe.seed), self.test
        if settings["select_on"] == "holdout":
            self.data, self.valid = self.data.split(settings["holdout"] or a_tenth(self.data))
        self.run = run or Training.start(self._network(usual, classes), self.recipe.seed)
        if self.run.network.classes != classes:
            raise ValueError(
                f"{resume} has {self.run.network.classes} classes, and the data have {classes}."
            )
        if self.run.network.class_names not in (None, tuple(self.data.class_names or ())):
            raise ValueError(
                f"{resume} was trained on other classes than {settings['dataset']} has."
            )
        check_data("test", self.test, self.run.network)
        sets = {"training": self.data, "validation": self.valid, "test": self.test}
        introduce(
            ", ".join(f"{len(data.labels):,} for {name}" for name, data in sets.items()),
            settings["labels"] or settings["dataset"],
            class_list(self.data.class_names or list(map(str, range(classes))), classes),
        )

    def _network(self, usual: Conventions, classes: int) -> GaborNetwork:
        mean, std = channel_statistics(self.data) if usual.mean is None else (usual.mean, usual.std)
        return GaborNetwork(
            self.settings["arch"],
            self.data.images.shape[1:],
            classes,
            [self.settings[name] for name in _KERNELS],
            self.settings["orientations"],
            mean,
            std,
            self.data.class_names,
            *usual.wide,
        )

    def report(self, model: Classifier) -> None:
        loss, accuracy = score(model, self.test)
        typer.echo(f"Test loss {loss:.6f}, test accuracy {accuracy:.2f}%")

    def train(self, folder: TrainFolder) -> None:
        run, recipe, settings = self.run, self.recipe, self.settings
        bar = ProgressBar("train")
        if not folder.continues:  # the earlier best model is not in this folder
            run = replace(run, best_accuracy=0)
        epochs = train(run, self.data, self.valid, recipe, progress=bar.advanced)
        limit = sum(run.network.families) * recipe.weight_decay / 2
        if recipe.beta > limit > 0:
            console.print(
                f"With --lambd over {limit:g}, σ outgrows the weight decay without bound."
            )
        folder.start(trains=run.epochs < recipe.epochs)
        if not folder.continues:  # so that there is something to resume from the first moment on
            save_checkpoint(run, folder.path / LAST, settings)
        folder.write_params(settings, run.network)
        folder.write_log(run)
        plotted = time.monotonic()
        try:
            with bar:
                for run in epochs:
                    self._record(folder, run)
                    if time.monotonic() > plotted + _PLOT_SECONDS:
                        folder.write_plot(run)
                        plotted = time.monotonic()
        except FloatingPointError as error:
            kept = f"{folder.path / LAST} holds epoch {run.epochs}."
            if folder.is_replacing:
                kept = "The earlier training is left as it was."
            raise FloatingPointError(f"{error} {kept}") from None
        folder.write_plot(run)
        folder.publish()

    def follow(self) -> None:
        """Train in step with rank 0, which writes the files."""
        for _ in train(self.run, self.data, self.valid, self.recipe):
            pass

    def _record(self, folder: TrainFolder, run: Training) -> None:
        """The last checkpoint comes after all that a resumed run would not write again."""
        row = run.log[-1]
        folder.write_filters(run)
        if row.valid_accuracy >= run.best_accuracy:
            save_checkpoint(run, folder.path / BEST, self.settings)
        save_checkpoint(run, folder.path / LAST, self.settings)
        folder.write_log(run)
        folder.publish()
        console.print(
            f"Epoch {run.epochs}/{self.recipe.epochs}: loss {row.train_loss:.4f}, "
            f"train {row.train_accuracy:.2f}%, valid {row.valid_accuracy:.2f}%"
        )

    def attack_best(self, folder: TrainFolder, trust_code: bool) -> None:
        path = folder.path / (BEST if (folder.path / BEST).exists() else LAST)
        best, _ = load_checkpoint(path, trust_code=trust_code)
        typer.echo(f"The best model is {path}, from epoch {best.epochs}.")
        self.report(model := best.model)
        if self.settings["attack"] == "none":
            return
        test: Dataset = self.test.sample(self.settings["attack_images"], self.recipe.seed)
        options: dict[str, Any] = PROTOCOLS[self.settings["attack"]] | {
            "eps": self.settings["eps"],
            "key": self.recipe.seed,
        }
        parts, first, count = [], 0, len(test.labels)
        with ProgressBar("attack") as bar:
            for images, labels, _ in blocks(test):
                ids = range(first, first := first + len(labels))
                progress = share_of(bar.advanced, ids[0], len(ids), count)
                found = robustness(model, images, labels, ids=ids, progress=progress, **options)
                parts.append(without_examples(found))
        whole = joined(parts)
        radii = self.settings["eps"]
        correct, robust, flipped = map(np.asarray, (whole.correct, whole.robust, whole.flipped))
        names = [as_typed(radius) for radius in radii]
        curve = curves.Curve(np.array(radii), names, correct, robust, flipped)
        curves.save(folder.path, curve)
        for line in (*aligned(curve.table()), *(f"Warning: {sign}" for sign in whole.warnings)):
            typer.echo(line)
