"""What `jaxperturb train` does: settle the settings, train into a folder, attack the best model.

Checkpoints and the standard data sets need PyTorch, so the caller passes in the functions for them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jaxperturb.attack.run import check_eps
from jaxperturb.checks import check_count
from jaxperturb.gabor.network import GaborNetwork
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
from jaxperturb.training.saving import CheckpointWriter, train_into
from jaxperturb.training.settings import DataSettings, NetworkSettings, Settings
from jaxperturb.types import Progress

# Loads `settings.model` for images of this shape, these class names, this many classes and a seed.
ModelLoader = Callable[[NetworkSettings, Sequence[int], Sequence[str] | None, int, int], Classifier]
# The settings that choose one of the paper's networks, and those that go with the user's own.
_PAPER_SETTINGS = "arch", "kernels1", "kernels2", "kernels3", "orientations", "gabor_start"
_MODEL_SETTINGS = "model", "weights", "pretrained", "mean", "std"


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
    fixed: dict[str, object] = {}
    if isinstance(network, GaborNetwork):
        first, second, third = (*network.families, 0)[:3]
        fixed = {"model": None, "arch": network.name}
        fixed |= {"kernels1": first, "kernels2": second, "kernels3": third}
        if network.gabor_layers:
            fixed["orientations"] = network.orientations
    else:
        fixed = {name: checkpoint.settings.get(name) for name in _MODEL_SETTINGS}
        fixed["model"] = fixed["model"] or network.name
        fixed = {name: value for name, value in fixed.items() if value is not None}
    for name, value in fixed.items():
        if chosen.get(name, value) != value:
            raise ValueError(f"{checkpoint.path} has `{name}={value}`, not {chosen[name]}.")
    # The authors train on all training images, so none can be held out afterwards.
    stored = checkpoint.settings or {"select_on": "test"}
    # Where a checkpoint does not say how its filters started, it was in the authors' way.
    return {"gabor_start": "published", **stored, **fixed, "input_shape": network.input_shape}


def _check_one_kind_of_network(chosen: Mapping[str, object], has_model: bool) -> None:
    for name in _PAPER_SETTINGS if has_model else _MODEL_SETTINGS:
        if name in chosen and has_model:
            raise ValueError(f"`{name}` is for the paper's networks, so it cannot go with `model`.")
        if name in chosen:
            raise ValueError(f"`{name}` is for your own network, which `model` names.")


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
        load_model: Loads the user's own network.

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
        load_model: ModelLoader,
    ) -> None:
        stored = _resumed_settings(checkpoint, chosen) if checkpoint else {}
        settings = _complete_settings({**stored, **chosen})
        has_model = settings.network.model is not None
        _check_one_kind_of_network(chosen, has_model)
        self._resumed_settings = checkpoint.settings if checkpoint else {}
        data, self.test = load_data(settings.data, load_named)
        data_settings = replace(settings.data, input_shape=data.images.shape[1:])
        self.settings = settings._replace(data=data_settings)
        # A checkpoint from Python may hold further entries of the user's own, which are kept.
        self._saved_settings = self.settings.as_dict()
        for name, value in stored.items():
            self._saved_settings.setdefault(name, value)
        if has_model:
            self._saved_settings = {
                name: value
                for name, value in self._saved_settings.items()
                if name not in _PAPER_SETTINGS
            }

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
        elif has_model:
            shape, seed = data.images.shape[1:], settings.recipe.seed
            model = load_model(settings.network, shape, data.class_names, classes, seed)
            self.start = Training.start(model)
        else:
            self.start = Training.start(self._new_network(classes), settings.recipe.seed)
        check_data("test", self.test, self.start.model)

    def _check_same_classes(self, checkpoint: Checkpoint, classes: int) -> None:
        network = checkpoint.training.network
        # The user's own network may have outputs to spare.
        has_spare = network.classes > classes and not isinstance(network, GaborNetwork)
        if network.classes != classes and not has_spare:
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
            start=self.settings.network.gabor_start,
            mean=mean,
            std=std,
            class_names=self.data.class_names,
            **conventions.wide_resnet,
        )

    @property
    def max_stable_beta(self) -> float:
        """The regulariser's weight above which σ outgrows the weight decay without bound."""
        sigmas = (self.start.weights[f"{name}.sigmas"] for name in self.start.network.gabor_layers)
        return sum(sigma.size for sigma in sigmas) * self.settings.recipe.weight_decay / 2

    def train_into(
        self, folder: TrainFolder, save_checkpoint: CheckpointWriter, progress: Progress
    ) -> Iterator[Training]:
        """Train, and yield the training after each epoch, once that epoch's files are written."""
        if folder.resumes_in_place:
            folder.renumber_filters(self.start.epochs, self._resumed_settings)
        recipe, settings = self.settings.recipe, self._saved_settings
        return train_into(
            folder, self.start, self.data, self.valid, recipe, settings, save_checkpoint, progress
        )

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
