"""`jaxperturb train`, with the flags of the Gabor paper's script.

There is an option for each field of the classes in `training/settings.py`.
"""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import Field, fields
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperCommand

from jaxperturb.cli.cluster import CLUSTER_HELP, Cluster
from jaxperturb.cli.data_options import parse_pixel_range
from jaxperturb.cli.options import fraction, fractions, parse_numbers, parse_shape
from jaxperturb.training.settings import DataSettings, EvaluationSettings, NetworkSettings, Recipe
from jaxperturb.viz.wording import as_typed

_PANELS = {
    "Data": DataSettings,
    "Network": NetworkSettings,
    "Training": Recipe,
    "The best model": EvaluationSettings,
}
# The flags that are not simply the setting's name.
_FLAGS = {
    "dataset": ("--dataset", "-d"),
    "arch": ("--arch", "-a"),
    "batch_size": ("--train-batch",),
    "weight_decay": ("--weight-decay", "--wd"),
    "beta": ("--lambd",),
    "adversarial": ("--train-adv/--no-train-adv",),
    "adversarial_eps": ("--adv-eps",),
    "adversarial_steps": ("--adv-steps",),
    "adversarial_warmup": ("--adv-warmup",),
}


# Paths are stored in full, so that a training can be resumed from any folder.
def _parse_dataset(text: str) -> str:
    from jaxperturb.training.data import standard_name

    return text if standard_name(text) else os.path.abspath(text)


def _parse_labels(text: str) -> str:
    return text if text == "folders" else os.path.abspath(text)


def _parse_channels(name: str, text: str) -> list[float]:
    return list(parse_numbers(name, text, float, "0.5,0.5,0.5"))


# The settings that are converted from what is typed: the option's type, and the conversion.
_PARSERS: dict[str, tuple[object, Callable[..., object]]] = {
    "dataset": (str, _parse_dataset),
    "data": (str, os.path.abspath),
    "labels": (str, _parse_labels),
    "pixel_range": (str, parse_pixel_range),
    "input_shape": (str, parse_shape),
    "schedule": (list[int], list),
    "adversarial_eps": (str, partial(fraction, "adv-eps")),
    "weights": (str, os.path.abspath),
    "mean": (str, partial(_parse_channels, "mean")),
    "std": (str, partial(_parse_channels, "std")),
    "optimizer": (str, str.lower),
    "eps": (list[str], partial(fractions, "eps")),
}


class TrainCommand(TyperCommand):
    """Accepts `--schedule 100 200`, as the authors' script does, for a repeated option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rewritten: list[str] = []
        for argument in args:
            follows_schedule_value = rewritten[-2:-1] == ["--schedule"]
            if follows_schedule_value and argument.isdecimal():
                rewritten.append("--schedule")
            rewritten.append(argument)
        return super().parse_args(ctx, rewritten)


def _help_text(setting: Field) -> str:
    text, default = setting.metadata["help"], setting.default
    if setting.name == "augment":
        return f"{text} The default depends on the data set."
    if default is None or isinstance(default, bool) or default == ():
        return text
    values = default if isinstance(default, tuple) else [default]
    return f"{text} By default {' '.join(map(as_typed, values))}."


def _option_type(setting: Field) -> Any:
    if setting.name in _PARSERS:
        option_type, _ = _PARSERS[setting.name]
        return option_type
    if get_origin(setting.type) is Literal:  # Typer takes choices as an enum
        return StrEnum(setting.name, {choice: choice for choice in get_args(setting.type)})
    return setting.type


def _option_for(setting: Field, panel: str) -> inspect.Parameter:
    """Make a setting's option. Its default is None, so that a checkpoint's value can stand in."""
    flags = _FLAGS.get(setting.name, ())
    option = typer.Option(
        *flags, help=_help_text(setting), rich_help_panel=panel, show_default=False
    )
    return inspect.Parameter(
        setting.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[_option_type(setting) | None, option],
    )


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer an option for each setting, in place of the command's `**options`."""
    *parameters, _ = inspect.signature(command).parameters.values()
    for panel, group in _PANELS.items():
        parameters += [_option_for(setting, panel) for setting in fields(group)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _chosen_settings(options: Mapping[str, object]) -> dict[str, object]:
    """Return the values of the options that the user has given."""
    chosen = {}
    for name, value in options.items():
        if value in (None, [], ""):
            continue
        if name in _PARSERS:
            _, parse = _PARSERS[name]
            value = parse(value)
        chosen[name] = value
    return chosen


@_with_settings
def train(
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            "--checkpoint",
            "-c",
            help="The output folder. By default that of --resume, or else ./checkpoint.",
        ),
    ] = None,
    resume: Annotated[
        Path | None,
        typer.Option(help="A checkpoint to resume. Its settings become the defaults."),
    ] = None,
    evaluate: Annotated[
        bool, typer.Option("--evaluate", "-e", help="Only score --resume on the test set.")
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace an earlier training, after one epoch of this."),
    ] = False,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Open a model or a checkpoint that can run code.")
    ] = False,
    cluster: Annotated[
        str | None, typer.Option(help=f"{CLUSTER_HELP} Add @HOST:PORT, at which rank 0 listens.")
    ] = None,
    test_batch: Annotated[
        int | None, typer.Option(help="Has no effect. It is accepted for the authors' commands.")
    ] = None,
    **options: object,
) -> None:
    """Train your own network or one of the Gabor paper's, and attack the best epoch's model."""
    from jaxperturb.runs.locks import claimed
    from jaxperturb.training.folder import TrainFolder

    host = Cluster.parse(cluster)
    chosen = _chosen_settings(options)
    if evaluate and not resume:
        raise ValueError("--evaluate needs the checkpoint, as --resume.")
    if checkpoint is None:
        checkpoint = resume.parent if resume else Path("checkpoint")

    with ExitStack() as lock:
        folder = None
        if host.rank == 0 and not evaluate:
            lock.enter_context(claimed(checkpoint))
            folder = TrainFolder(checkpoint, resume, overwrite=overwrite)
        # This takes seconds to import, so the folder is checked first.
        from jaxperturb.cli import train_run

        if evaluate:
            experiment = train_run.prepare(chosen, resume, trust_code)
            train_run.show_test_score(experiment, experiment.start.model)
            return
        with host.joined():
            experiment = train_run.prepare(chosen, resume, trust_code)
            if folder is None:
                experiment.train_without_files()
            else:
                train_run.train_and_show(experiment, folder)
        if folder is not None:
            train_run.evaluate_best(experiment, folder, trust_code)
