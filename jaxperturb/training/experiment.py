"""What `jaxperturb train` does: settle the settings, train into a folder, attack the best model.

Checkpoints and the standard data sets need PyTorch, so the caller passes in the functions for them.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jaxperturb.attack.run import check_eps
from jaxperturb.checks import check_count
from jaxperturb.gabor.network import GaborNetwork
from jaxperturb.io.layout import BEST_CHECKPOINT, LAST_CHECKPOINT
from jaxperturb.model.classifier import Classifier
from jaxperturb.training.data import (
    NamedDatasetLoader,
    channel_statistics,
    conventions_for,
    default_holdout,
    load_data,
)
from jaxperturb.training.epochs import check_data, train
from jaxperturb.training.evaluation import write_robustness_table
from jaxperturb.training.folder import LOG, TrainFolder, read_log
from jaxperturb.training.result import Training
from jaxperturb.training.settings import DataSettings, NetworkSettings, Settings
from jaxperturb.types import Progress

# Writes a training and its settings to a path, as `torch_bridge.save_checkpoint` does.
CheckpointWriter = Callable[[Training, Path, Mapping[str, object]], None]
# Drawing the learning curves can take longer than a short epoch, so it is not done after each.
_SECONDS_BETWEEN_PLOTS = 60


class Checkpoint(NamedTuple):
    """A checkpoint to resume, and the settings that it holds. The authors' files hold none."""

    path: Path
    training: Training
    settings: Mapping[str, object]


def _resumed_training(checkpoint: Checkpoint) -> Training:
    """Return the checkpoint's training. The authors keep their log in a file beside it."""
    training = checkpoint.training
    log = checkpoint.path.with_name(LOG)
    if checkpoint.settings or not log.is_file():
        return training
    return replace(training, log=tuple(read_log(log)[: training.epochs]))


def _resumed_settings(checkpoint: Checkpoint, chosen: Mapping[str, object]) -> dict[str, object]:
    """Return the checkpoint's settings, and refuse `chosen` ones that would change its network."""
    network = checkpoint.training.network
    first, second, third = (*network.families, 0)[:3]
    fixed = vars(NetworkSettings(network.name, first, second, third, network.orientations))
    if not network.gabor_layers:
        del fixed["orientations"]
    for name, value in fixed.items():
        if chosen.get(name, value) != value:
            raise ValueError(f"{checkpoint.path} has `{name}={value}`, not {chosen[name]}.")
    # The authors train on all training images, so none can be held out afterwards.
    stored = checkpoint.settings or {"select_on": "test"}
    return {**stored, **fixed, "input_shape": network.input_shape}


def _complete_settings(values: Mapping[str, object]) -> Settings:
    """Add the defaults, some of which depend on the data set, and check the values."""
    conventions = conventions_for(str(values.get("dataset", DataSettings.dataset)))
    by_dataset = {"augment": conventions.augment, "eps": conventions.eps}
    completed = {name: values.get(name) or default for name, default in by_dataset.items()}
    settings = Settings.from_dict({**values, **completed})
    check_eps(settings.evaluation.eps, "linf")
    for name in ("limit", "holdout", "attack_images"):
        if values.get(name) is not None:
            check_count(f"`{name}`", values[name], 1, 2**62)
    return settings


class Experiment:
    """A training's settings, data and starting point, all checked before any file is written.

    Args:
        chosen: The settings that the user has given, by their names in `training/settings.py`.
            Others come from the checkpoint, or else are the defaults.
        checkpoint: What to resume, or None to start from random weights.
        load_named: Loads a standard data set.

    Attributes:
        settings: All the settings.
        data, valid, test: The images to train on, to choose the best epoch on, and to test it on.
        start: The training before the first epoch that is left to do.
    """

    def __init__(
        self,
        chosen: Mapping[str, object],
        checkpoint: Checkpoint | None,
        load_named: NamedDatasetLoader,
    ) -> None:
        stored = _resumed_settings(checkpoint, chosen) if checkpoint else {}
        settings = _complete_settings({**stored, **chosen})
        data, self.test = load_data(settings.data, load_named)
        data_settings = replace(settings.data, input_shape=data.images.shape[1:])
        self.settings = settings._replace(data=data_settings)
        # A checkpoint from Python may hold further entries of the user's own, which are kept.
        self._saved_settings = self.settings.as_dict()
        for name, value in stored.items():
            self._saved_settings.setdefault(name, value)

        if data.class_names:
            classes = len(data.class_names)
        else:
            classes = int(max(data.labels.max(), self.test.labels.max())) + 1
        data = data.sample(settings.data.limit, settings.recipe.seed)
        if settings.evaluation.select_on == "holdout":
            self.data, self.valid = data.split(settings.evaluation.holdout or default_holdout(data))
        else:
            self.data, self.valid = data, self.test

        if checkpoint:
            self._check_same_classes(checkpoint, classes)
            self.start = _resumed_training(checkpoint)
        else:
            self.start = Training.start(self._new_network(classes), settings.recipe.seed)
        check_data("test", self.test, self.start.network)

    def _check_same_classes(self, checkpoint: Checkpoint, classes: int) -> None:
        network = checkpoint.training.network
        if network.classes != classes:
            raise ValueError(
                f"{checkpoint.path} has {network.classes} classes, and the data have {classes}."
            )
        if network.class_names not in (None, tuple(self.data.class_names or ())):
            raise ValueError(
                f"{checkpoint.path} was trained on other classes than "
                f"{self.settings.data.dataset} has."
            )

    def _new_network(self, classes: int) -> GaborNetwork:
        conventions = conventions_for(self.settings.data.dataset)
        mean, std = conventions.mean, conventions.std
        if not mean:
            mean, std = channel_statistics(self.data)
        return GaborNetwork(
            name=self.settings.network.arch,
            input_shape=self.data.images.shape[1:],
            classes=classes,
            families=self.settings.network.families,
            orientations=self.settings.network.orientations,
            mean=mean,
            std=std,
            class_names=self.data.class_names,
            **conventions.wide_resnet,
        )

    @property
    def max_stable_beta(self) -> float:
        """The regulariser's weight above which σ outgrows the weight decay without bound."""
        return sum(self.start.network.families) * self.settings.recipe.weight_decay / 2

    def train_into(
        self, folder: TrainFolder, save_checkpoint: CheckpointWriter, progress: Progress
    ) -> Iterator[Training]:
        """Train, and yield the training after each epoch, once that epoch's files are written."""
        recipe = self.settings.recipe
        training = self.start
        if not folder.resumes_in_place:  # the best model so far is not in this folder
            training = replace(training, best_accuracy=0)
        # This call checks the data, so it comes before the folder is touched.
        epochs = train(training, self.data, self.valid, recipe, progress=progress)
        folder.start(has_epochs_left=training.epochs < recipe.epochs)
        if not folder.resumes_in_place:  # so that there is something to resume from the start
            save_checkpoint(training, folder.path / LAST_CHECKPOINT, self._saved_settings)
        folder.write_params(self._saved_settings, training.network)
        folder.write_log(training)

        last_plot = time.monotonic()
        try:
            for training in epochs:
                self._save_epoch(training, folder, save_checkpoint)
                yield training
                if time.monotonic() > last_plot + _SECONDS_BETWEEN_PLOTS:
                    folder.write_plot(training)
                    last_plot = time.monotonic()
        except FloatingPointError as error:
            if folder.is_replacing:
                kept = "The earlier training is left as it was."
            else:
                kept = f"{folder.path / LAST_CHECKPOINT} holds epoch {training.epochs}."
            raise FloatingPointError(f"{error} {kept}") from None
        folder.write_plot(training)
        folder.publish()

    def _save_epoch(
        self, training: Training, folder: TrainFolder, save_checkpoint: CheckpointWriter
    ) -> None:
        # The last checkpoint is written after every file that resuming would not write again.
        folder.write_filters(training)
        if training.log[-1].valid_accuracy >= training.best_accuracy:
            save_checkpoint(training, folder.path / BEST_CHECKPOINT, self._saved_settings)
        save_checkpoint(training, folder.path / LAST_CHECKPOINT, self._saved_settings)
        folder.write_log(training)
        folder.publish()

    def train_without_files(self) -> None:
        """Train in lockstep with the cluster's first host, which writes the files."""
        for _ in train(self.start, self.data, self.valid, self.settings.recipe):
            pass

    def attack(self, model: Classifier, folder: TrainFolder, progress: Progress) -> Sequence[str]:
        """Write the model's robustness table on the test set. Returns a summary's lines."""
        evaluation = self.settings.evaluation
        seed = self.settings.recipe.seed
        return write_robustness_table(
            model,
            self.test.sample(evaluation.attack_images, seed),
            folder.path,
            protocol=evaluation.attack,
            eps=evaluation.eps,
            seed=seed,
            progress=progress,
        )
