"""Training into a folder from Python. It is here because the checkpoints are PyTorch's files."""

from collections import deque
from dataclasses import replace
from pathlib import Path

from jaxperturb import Classifier, Dataset, GaborNetwork, Recipe, Training
from jaxperturb.io.files import PathLike
from jaxperturb.io.layout import LAST_CHECKPOINT
from jaxperturb.runs.locks import claimed
from jaxperturb.types import Progress
from torch_bridge.loading.training_checkpoints import load_checkpoint, save_checkpoint


def train_in_folder(
    start: GaborNetwork | Classifier | Training,
    data: Dataset,
    valid: Dataset,
    recipe: Recipe,
    folder: PathLike,
    *,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Training:
    """Run `jaxperturb.train` to its end, and write the folder that `jaxperturb train` writes.

    That has the checkpoints of the last and the best epoch, the log and the plots, but no attack
    table. In a cluster of hosts, use `jaxperturb.train` and `save_checkpoint` instead.

    Args:
        start, data, valid, recipe, progress: As in `jaxperturb.train`.
        folder: Where to write.
        resume: If the folder has a training of this network, continue that in place of `start`.
            The default is False.
        overwrite: Replace a training in the folder. The default is False.

    Returns:
        The Training after the last epoch. Its `best` is that of the best epoch, even if that came
        before a resume.

    Example:
        >>> import numpy as np, torch, jaxperturb as jp, torch_bridge as tb
        >>> module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
        >>> data = jp.Dataset(np.eye(4).reshape(4, 2, 2, 1), np.array([0, 0, 1, 1]))
        >>> model = tb.convert(module, (2, 2, 1))
        >>> tb.train_in_folder(model, data, data, jp.Recipe(epochs=2), "run", resume=True).epochs
        2
    """
    # These import Matplotlib, which takes half a second.
    from jaxperturb.training.folder import TrainFolder
    from jaxperturb.training.saving import train_into

    path = Path(folder)
    training = start if isinstance(start, Training) else Training.start(start, recipe.seed)
    with claimed(path):
        last = path / LAST_CHECKPOINT
        files = TrainFolder(path, last if resume and last.exists() else None, overwrite=overwrite)
        if files.resumes_in_place:
            resumed, settings = load_checkpoint(last)
            if resumed.network.modes != training.network.modes:
                raise ValueError(f"{last} is the training of another network.")
            files.renumber_filters(resumed.epochs, settings)
            training = resumed
        else:
            settings = {}
        settings |= recipe.as_dict()
        epochs = train_into(
            files, training, data, valid, recipe, settings, save_checkpoint, progress
        )
        (training,) = deque(epochs, maxlen=1) or [training]
        best, _ = load_checkpoint(files.best_checkpoint)
        files.write_singular_values(best.model)
    return training if training.is_best else replace(training, earlier_best=best)
