"""Training into a folder, with every file kept whole and the last epoch always resumable."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from jaxperturb.io.datasets import Dataset
from jaxperturb.io.layout import BEST_CHECKPOINT, LAST_CHECKPOINT
from jaxperturb.training.epochs import train
from jaxperturb.training.folder import TrainFolder
from jaxperturb.training.result import Training
from jaxperturb.training.settings import Recipe
from jaxperturb.types import Progress

# Writes a training and its settings to a path, as `torch_bridge.save_checkpoint` does.
CheckpointWriter = Callable[[Training, Path, Mapping[str, object]], None]
# Drawing the learning curves can take longer than a short epoch, so it is not done after each.
_SECONDS_BETWEEN_PLOTS = 60


def train_into(
    folder: TrainFolder,
    training: Training,
    data: Dataset,
    valid: Dataset,
    recipe: Recipe,
    settings: Mapping[str, object],
    save_checkpoint: CheckpointWriter,
    progress: Progress | None,
) -> Iterator[Training]:
    """Train, and yield the training after each epoch, once that epoch's files are written."""
    if not folder.resumes_in_place:  # the best model so far is not in this folder
        training = replace(training, best_accuracy=0)
    # This call checks the data, so it comes before the folder is touched.
    epochs = train(training, data, valid, recipe, progress=progress)
    folder.start(has_epochs_left=training.epochs < recipe.epochs)
    if not folder.resumes_in_place:  # so that there is something to resume from the start
        save_checkpoint(training, folder.path / LAST_CHECKPOINT, settings)
    folder.write_params(settings, training.network)
    folder.write_log(training)

    last_plot = time.monotonic()
    try:
        for training in epochs:
            # The last checkpoint is written after every file that resuming would not write again.
            folder.write_filters(training)
            if training.is_best:
                save_checkpoint(training, folder.path / BEST_CHECKPOINT, settings)
            save_checkpoint(training, folder.path / LAST_CHECKPOINT, settings)
            folder.write_log(training)
            folder.publish()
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
