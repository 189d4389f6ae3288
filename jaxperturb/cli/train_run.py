"""What `jaxperturb train` prints, and its link to PyTorch. The work is in `training/experiment.py`.

Importing this module imports PyTorch, which takes seconds.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import typer

from jaxperturb.cli.introduction import class_list, introduce
from jaxperturb.cli.terminal import ProgressBar, as_options, console
from jaxperturb.model.classifier import Classifier
from jaxperturb.training.evaluation import score
from jaxperturb.training.experiment import Checkpoint, Experiment
from jaxperturb.training.folder import TrainFolder
from jaxperturb.training.settings import NetworkSettings
from torch_bridge import load_checkpoint, load_dataset, save_checkpoint
from torch_bridge.loading.for_training import load_for_training


def prepare(chosen: Mapping[str, object], resume: Path | None, trust_code: bool) -> Experiment:
    """Load the checkpoint and the data, and say what they hold."""
    checkpoint = None
    if resume:
        checkpoint = Checkpoint(resume, *load_checkpoint(resume, trust_code=trust_code))

    def load_model(
        settings: NetworkSettings,
        shape: Sequence[int],
        class_names: Sequence[str] | None,
        classes: int,
        seed: int,
    ) -> Classifier:
        model, notes = load_for_training(settings, shape, class_names, classes, seed, trust_code)
        for note in notes:
            console.print(as_options(note))
        return model

    experiment = Experiment(chosen, checkpoint, load_dataset, load_model)

    sets = {"training": experiment.data, "validation": experiment.valid, "test": experiment.test}
    sizes = ", ".join(f"{len(data.labels):,} for {name}" for name, data in sets.items())
    label_source = experiment.settings.data.labels or experiment.settings.data.dataset
    classes = experiment.start.network.classes
    class_names = experiment.data.class_names or [str(index) for index in range(classes)]
    introduce(sizes, label_source, class_list(class_names, classes))
    return experiment


def show_test_score(experiment: Experiment, model: Classifier) -> None:
    loss, accuracy = score(model, experiment.test)
    typer.echo(f"Test loss {loss:.6f}, test accuracy {accuracy:.2f}%")


def train_and_show(experiment: Experiment, folder: TrainFolder) -> None:
    """Train into the folder, with a progress bar and a line for each epoch."""
    recipe = experiment.settings.recipe
    if 0 < experiment.max_stable_beta < recipe.beta:
        console.print(
            f"With --lambd over {experiment.max_stable_beta:g}, σ outgrows the weight decay "
            "without bound."
        )
    with ProgressBar("train") as bar:
        for training in experiment.train_into(folder, save_checkpoint, bar.advanced):
            row = training.log[-1]
            attacked = "".join(f", under PGD {a:.2f}%" for a in training.robust_accuracies[-1:])
            console.print(
                f"Epoch {training.epochs}/{recipe.epochs}: loss {row.train_loss:.4f}, "
                f"train {row.train_accuracy:.2f}%, valid {row.valid_accuracy:.2f}%{attacked}"
            )


def evaluate_best(experiment: Experiment, folder: TrainFolder, trust_code: bool) -> None:
    """Show how the best epoch's model does on the test set, clean and under attack."""
    best, _ = load_checkpoint(folder.best_checkpoint, trust_code=trust_code)
    typer.echo(f"The best model is {folder.best_checkpoint}, from epoch {best.epochs}.")
    model = best.model
    show_test_score(experiment, model)
    folder.write_singular_values(model)
    if experiment.settings.evaluation.attack == "none":
        return
    with ProgressBar("attack") as bar:
        lines = experiment.attack(model, folder, bar.advanced)
    for line in lines:
        typer.echo(line)
