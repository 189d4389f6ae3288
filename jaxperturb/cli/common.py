"""What the commands share: errors, progress, and running a job into a folder."""

from collections.abc import Callable, Container, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any
from zipfile import BadZipFile

import typer
from rich import progress as bars
from rich.console import Console

from jaxperturb.classifier import Classifier
from jaxperturb.io.inputs import find_inputs
from jaxperturb.io.run_folder import RunFolder
from jaxperturb.io.runner import Job, run_job

SOME_FAILED, BAD_INPUT = 1, 2

# File and class names are text, never markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class FitChoice(StrEnum):
    crop = "crop"
    squash = "squash"
    pad = "pad"


Inputs = Annotated[list[Path], typer.Argument(help="Image files, or folders to search.")]
Out = Annotated[Path | None, typer.Option(help="The run folder. By default a new one in runs/.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run in --out.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds all noise.")]
FitOption = Annotated[
    FitChoice | None,
    typer.Option(help="squash and pad keep the whole picture. By default as the weights expect."),
]


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Faults in the input or on disk end in one message and exit code 2, not in a traceback."""

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        try:
            command(**arguments)
        except (ValueError, OSError, FloatingPointError, BadZipFile) as error:
            console.print(f"Error: {error}", style="red")
            raise typer.Exit(BAD_INPUT) from error

    return wrapper


def class_argument(text: str | None) -> int | str | None:
    """A class as typed: an index if it is a whole number, otherwise a name."""
    return int(text) if text and text.strip().removeprefix("-").isdecimal() else text


def refuse_foreign_settings(method: str, given: Mapping[str, Any], known: Container[str]) -> None:
    for name in (name for name, value in given.items() if value is not None and name not in known):
        raise ValueError(f"--{name.replace('_', '-')} is not a setting of --method {method}.")


def new_run_path(command: str) -> Path:
    return Path("runs") / f"{command}-{datetime.now():%Y%m%d-%H%M%S}"


class ProgressBar(bars.Progress):
    def __init__(self, title: str, total: float = 1) -> None:
        columns = bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn()
        super().__init__(title, *columns, bars.TimeRemainingColumn(), console=console)
        self._task = self.add_task(title, total=total)

    def advanced(self, done: float, total: float | None = None) -> None:
        self.update(self._task, completed=done, total=total)

    def failed(self, error: Exception) -> None:
        console.print(str(error), style="red")


class Run:
    """A command's inputs and folder, checked before the slow work of loading a model."""

    def __init__(self, command: str, paths: Sequence[Path], out: Path | None, overwrite: bool):
        self.command = command
        self.inputs, skipped = find_inputs(paths) if paths else ([], [])
        files = [item.path for item in self.inputs]
        self.folder = RunFolder(out or new_run_path(command), overwrite=overwrite, inputs=files)
        if skipped:
            names = ", ".join(path.name for path in skipped[:5]) + ", ..." * (len(skipped) > 5)
            console.print(f"Passing over {len(skipped)} file(s) that are not images: {names}")

    def execute(self, job: Job, model: Classifier, fit: Any = None) -> None:
        """Run the job. If any file cannot be read, finish the others and exit with code 1."""
        total = len(self.inputs)
        with ProgressBar(self.command, total) as bar:
            failures = run_job(job, model, self.inputs, self.folder, bar, fit=fit and fit.value)
        for line in job.finish(self.folder.path):
            typer.echo(line)
        typer.echo(f"{total - failures} of {total} image(s) done. Results: {self.folder.path}")
        if failures:
            raise typer.Exit(SOME_FAILED)
