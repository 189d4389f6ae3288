"""`jaxperturb evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxperturb.cli import options as shared
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import RunOptions


@shared.with_groups(run=RunOptions, source=ModelOptions)
def evaluate(
    run: RunOptions,
    source: ModelOptions,
    inputs: Annotated[
        list[Path] | None, typer.Argument(help="Image files or folders, unless --dataset is given.")
    ] = None,
    labels: Annotated[
        str, typer.Option(help="A table of file names and classes, or 'folders'.")
    ] = "folders",
    label_column: shared.LabelColumn = None,
    dataset: Annotated[
        str | None, typer.Option(help="The test set of mnist, cifar10, cifar100 or svhn.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Where that data set is, or is to go.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only the first images.")] = None,
    eps: Annotated[
        list[str] | None, typer.Option(help="The radii. By default 2/255,4/255,8/255.")
    ] = None,
    attack: Annotated[
        str, typer.Option(help="auto, or any of pgd,pgd-margin,apgd-ce,apgd-t.")
    ] = "auto",
    norm: shared.Norm = None,
    steps: shared.Steps = None,
    step_size: shared.StepSize = None,
    restarts: shared.Restarts = None,
    save_examples: Annotated[
        bool, typer.Option("--save-examples", help="Keep each adversarial example, as floats.")
    ] = False,
    seed: shared.Seed = 0,
) -> None:
    """Measure accuracy and flip rate under attack, over a list of eps."""
    from jaxperturb.cli.folder_run import FolderRun
    from jaxperturb.io.evaluate_job import EvaluateJob
    from jaxperturb.io.inputs import dataset_inputs
    from jaxperturb.io.labels import FOLDERS

    if bool(inputs) == bool(dataset) or (dataset and labels != FOLDERS):
        raise ValueError("Give either images with their labels, or --dataset.")
    given: dict[str, Any] = {
        "eps": shared.fractions("eps", eps) if eps else None,
        "attack": attack.split(","),
        "norm": norm,
        "steps": steps,
        "step_size": None if step_size is None else shared.fraction("step-size", step_size),
        "restarts": restarts,
    }
    files = FolderRun(inputs or [], run, source)
    model = source.load()
    if dataset:
        from torch_bridge import load_dataset

        files.inputs = dataset_inputs(dataset, load_dataset(dataset, root=data), model)
    else:
        # All folders count toward their order, but a table need name only the images taken.
        files.inputs = files.inputs[: None if labels == FOLDERS else limit]
        files.label(model, labels, label_column)
    files.inputs = files.inputs[:limit]
    files.execute(EvaluateJob(model, seed, save_examples=save_examples, **given))
