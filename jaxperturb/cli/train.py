"""`jaxperturb train`, with the flags of the Gabor paper's script."""

import os
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from jaxperturb.cli.cluster import HELP, Cluster
from jaxperturb.cli.data_options import LabelColumn, Limit, PixelRange, parse_pixel_range
from jaxperturb.cli.options import fraction, fractions, parse_shape


class TrainCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """`--schedule 100 200`, as argparse takes it, becomes a repeated option."""
        spread: list[str] = []
        for argument in args:
            follows = spread[-2:-1] == ["--schedule"] and argument.isdecimal()
            spread += ["--schedule", argument] if follows else [argument]
        return super().parse_args(ctx, spread)


class Selection(StrEnum):
    holdout = "holdout"
    test = "test"


class Protocol(StrEnum):
    auto = "auto"
    pgd = "pgd"
    paper = "paper"
    none = "none"


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **settings)


def _data(text: str, *names: str, **settings: Any) -> Any:
    return _option("Data", text, *names, **settings)


def _network(text: str, *names: str) -> Any:
    return _option("Network", text, *names)


def _recipe(text: str, *names: str) -> Any:
    return _option("Training", text, *names)


def _table(text: str, **settings: Any) -> Any:
    return _option("The table at the end", text, **settings)


def train(
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            "--checkpoint", "-c", help="The output folder: checkpoint, or that of --resume."
        ),
    ] = None,
    resume: Annotated[
        Path | None,
        typer.Option(help="A checkpoint to go on from. Its settings become the defaults."),
    ] = None,
    evaluate: Annotated[
        bool, typer.Option("--evaluate", "-e", help="Only score --resume on the test set.")
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace an earlier run, after one epoch of this one."),
    ] = False,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Open a checkpoint that can run code.")
    ] = False,
    cluster: Annotated[
        str | None, typer.Option(help=f"{HELP} Add @HOST:PORT, at which rank 0 listens.")
    ] = None,
    dataset: Annotated[
        str | None,
        _data(
            "cifar100 (default), cifar10, mnist, SVHN, imagenet, an .npz, a table or class "
            "folders.",
            "--dataset",
            "-d",
        ),
    ] = None,
    data: Annotated[str | None, _data("Where the named data set is, or is to go.")] = None,
    labels: Annotated[
        str | None, _data("For a folder of images: a table of files and classes.")
    ] = None,
    label_column: LabelColumn = None,
    limit: Limit = None,
    pixel_range: PixelRange = None,
    input_shape: Annotated[str | None, _data("For folders: such as 64 or 28x28x1 (HxWxC).")] = None,
    augment: Annotated[
        str | None, _data("none, crop or crop-flip. By default by data set.")
    ] = None,
    select_on: Annotated[
        Selection | None, _data("What chooses the best model. The paper used the test set.")
    ] = None,
    holdout: Annotated[
        int | None, _data("Images to hold out: a tenth, at most 5000.", min=1)
    ] = None,
    arch: Annotated[
        str | None,
        _network(
            "vgg16 (default), lenet, madry, alexnet, resnet18 or wide-resnet.", "--arch", "-a"
        ),
    ] = None,
    kernels1: Annotated[int | None, _network("Gabor families for the first convolution.")] = None,
    kernels2: Annotated[int | None, _network("For the second.")] = None,
    kernels3: Annotated[int | None, _network("For the third.")] = None,
    orientations: Annotated[int | None, _network("Angles in a family (8).")] = None,
    epochs: Annotated[int | None, _recipe("In all (300).")] = None,
    batch_size: Annotated[int | None, _recipe("Images in a step (128).", "--train-batch")] = None,
    test_batch: Annotated[
        int | None, _recipe("Has no effect: scoring sizes its own batches.")
    ] = None,
    lr: Annotated[float | None, _recipe("The first learning rate (0.01).")] = None,
    schedule: Annotated[
        list[int] | None, _recipe("Zero-based epochs at whose start it falls (100 200).")
    ] = None,
    gamma: Annotated[float | None, _recipe("The factor by which it falls (0.1).")] = None,
    momentum: Annotated[float | None, _recipe("SGD's (0.9).")] = None,
    weight_decay: Annotated[
        float | None, _recipe("On every parameter (5e-4).", "--weight-decay", "--wd")
    ] = None,
    beta: Annotated[float | None, _recipe("β, the weight of −mean(σ²) (0).", "--lambd")] = None,
    seed: Annotated[int | None, _recipe("Seeds everything (111).")] = None,
    adversarial: Annotated[
        bool | None, _recipe("Train on PGD's examples.", "--train-adv/--no-train-adv")
    ] = None,
    adversarial_eps: Annotated[str | None, _recipe("Their radius (8/255).", "--adv-eps")] = None,
    adversarial_steps: Annotated[int | None, _recipe("Their steps (20).", "--adv-steps")] = None,
    attack: Annotated[Protocol | None, _table("By default auto. paper is PGD-200 × 10.")] = None,
    attack_images: Annotated[
        int | None, _table("A seeded sample of the test images.", min=1)
    ] = None,
    eps: Annotated[list[str] | None, _table("The radii. By default the paper's.")] = None,
) -> None:
    """Train a network with or without Gabor layers, and attack the best epoch's model."""
    arguments = dict(locals())
    from jaxperturb.attack.search import check_eps
    from jaxperturb.cli.train_data import known_name
    from jaxperturb.runs.locks import claimed
    from jaxperturb.training.folder import TrainFolder

    place = Cluster.parse(cluster)
    if evaluate and not resume:
        raise ValueError("--evaluate needs the checkpoint, as --resume.")
    path = checkpoint or (resume.parent if resume else Path("checkpoint"))
    # Paths are stored whole, so that a run can be resumed from anywhere.
    parsed = {
        "dataset": dataset and (dataset if known_name(dataset) else os.path.abspath(dataset)),
        "data": data and os.path.abspath(data),
        "labels": labels if labels in (None, "folders") else os.path.abspath(str(labels)),
        "pixel_range": parse_pixel_range(pixel_range),
        "input_shape": input_shape and parse_shape(input_shape),
        "adversarial_eps": adversarial_eps and fraction("adv-eps", adversarial_eps),
        "eps": eps and fractions("eps", eps),
    }
    check_eps(parsed["eps"] or 0, "linf")

    with ExitStack() as lock:
        folder = None
        if not (evaluate or place.rank):
            lock.enter_context(claimed(path))
            folder = TrainFolder(path, resume, overwrite=overwrite)
        from jaxperturb.cli.train_run import (  # imports PyTorch, which takes seconds
            DEFAULTS,
            TrainRun,
        )

        given = {
            k: v for k, v in (arguments | parsed).items() if k in DEFAULTS and v not in (None, [])
        }
        if evaluate:
            run = TrainRun(given, resume, trust_code)
            run.report(run.run.model)
            return
        with place.joined():
            run = TrainRun(given, resume, trust_code)
            if folder:
                run.train(folder)
            else:
                run.follow()
        if folder:
            run.attack_best(folder, trust_code)
