"""`jaxperturb evaluate`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from jaxperturb.attack.robustness import robustness
from jaxperturb.classifier import Classifier
from jaxperturb.cli import attack_options as shared
from jaxperturb.cli.common import FitOption, Out, Overwrite, Run, Seed
from jaxperturb.cli.model_options import ModelOptions, with_model_options
from jaxperturb.io.evaluate_job import EvaluateJob
from jaxperturb.io.inputs import Input, dataset_inputs


def _test_set(name: str, root: Path | None, model: Classifier) -> list[Input]:
    from torch_bridge.datasets import load_dataset  # takes seconds, so not before it is needed

    dataset = load_dataset(name, root=root)
    names = list(dataset.class_names or ())
    if len(names) != model.class_count():
        raise ValueError(f"{name} has {len(names)} classes, and the model {model.class_count()}.")
    if model.class_names and set(model.class_names) == set(names):  # perhaps in another order
        order = [model.class_names.index(name) for name in names]
        dataset = dataset._replace(labels=np.take(order, dataset.labels))
    return dataset_inputs(name, dataset)


@with_model_options
def evaluate(
    source: ModelOptions,
    inputs: Annotated[
        list[Path] | None, typer.Argument(help="Image files or folders, unless --dataset is given.")
    ] = None,
    labels: Annotated[
        str, typer.Option(help="A table of file names and classes, or 'folders'.")
    ] = shared.FOLDERS,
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
    out: Out = None,
    overwrite: Overwrite = False,
    fit: FitOption = None,
    seed: Seed = 0,
) -> None:
    """Measure accuracy and flip rate under attack, over a list of eps."""
    if bool(inputs) == bool(dataset) or (dataset and labels != shared.FOLDERS):
        raise ValueError("Give either images with their labels, or --dataset.")
    options = shared.with_defaults(
        robustness,
        eps=eps and shared.fractions("eps", eps),
        attack=attack.split(","),
        norm=norm,
        steps=steps,
        step_size=None if step_size is None else shared.fraction("step-size", step_size),
        restarts=restarts,
    )
    run = Run("evaluate", inputs or [], out, overwrite)
    model = source.load()
    if dataset:
        run.inputs = _test_set(dataset, data, model)[:limit]
    elif labels == shared.FOLDERS:  # all folders count toward their order
        run.inputs = shared.labelled(run.inputs, model, labels, None)[:limit]
    else:
        run.inputs = shared.labelled(run.inputs[:limit], model, labels, label_column)
    settings = {
        "command": "evaluate",
        "dataset": dataset,
        "labels": None if dataset else labels,
        "label_column": label_column,
        "limit": limit,
        "save_examples": save_examples,
        "seed": seed,
        **options,
        "model": source.describe(),
    }
    run.execute(EvaluateJob(model, settings, options | {"key": seed}), model, fit)
