"""What the commands show in the terminal: errors, exit codes and progress.

The library's messages are written for Python callers, with keywords in backticks. A command shows
each keyword that is one of its options as the user would type it. See `as_options`.
"""

import dis
import inspect
import os
import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps

import typer
from rich import progress as bars
from rich.console import Console

# Exit codes.
SOME_FAILED = 1
BAD_INPUT = 2
BUG = 3

# File and class names are text, never markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

# The options of the command that is running, such as "--label-offset".
_running_options = ContextVar("running_options", default=frozenset[str]())
_KEYWORD = re.compile(r"`(?P<name>\w+)(=(?P<value>[^`]+))?`")


def as_options(message: str) -> str:
    """Rewrite each keyword in backticks that is an option of the running command.

    `label_offset` becomes --label-offset, `overwrite=True` --overwrite, `early_exit=False`
    --no-early-exit, `method="fool"` --method fool, and `pixel_range=(0, 4095)` --pixel-range
    0,4095. Anything else in backticks stays as it is.
    """

    def rewrite(keyword: re.Match[str]) -> str:
        name = keyword["name"].replace("_", "-")
        value = keyword["value"]
        option = f"--no-{name}" if value == "False" else f"--{name}"
        if option not in _running_options.get():
            return keyword[0]
        if value in (None, "True", "False"):
            return option
        typed_value = value.strip("()[]'\"").replace(", ", ",")
        return f"{option} {typed_value}"

    return _KEYWORD.sub(rewrite, message)


def _is_bad_input(error: Exception) -> bool:
    """Whether one of our own checks raised the error, as opposed to a call that failed."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or not isinstance(error, ValueError | TypeError | FloatingPointError):
        return False
    package = last.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return package in ("jaxperturb", "torch_bridge") and instruction == "RAISE_VARARGS"


def _report(error: Exception) -> int:
    """Show an error, and return the exit code for it."""
    is_expected = isinstance(error, OSError | MemoryError) or _is_bad_input(error)
    if not is_expected or os.environ.get("JAXPERTURB_TRACEBACK"):
        console.print("".join(traceback.format_exception(error)))
    if is_expected:
        console.print(f"Error: {as_options(str(error))}", style="red")
        return BAD_INPUT
    console.print(
        "This error was not expected. Unless it comes from your own model's code, it is a "
        "bug in jaxperturb. Please report it with the traceback above.",
        style="red",
    )
    return BUG


@contextmanager
def errors_reported(options: Iterable[str] = ()) -> Iterator[None]:
    """End on bad input or a disk error with one message, in which `options` are shown as typed.

    Any other error shows its traceback.
    """
    token = _running_options.set(_running_options.get().union(options))
    try:
        yield
    except (typer.Exit, typer.Abort):
        raise
    except Exception as error:
        raise typer.Exit(_report(error)) from error
    finally:
        _running_options.reset(token)


def options_of(context: typer.Context) -> list[str]:
    """The options of the running command, such as "--label-offset"."""
    return [name for p in context.command.params for name in (*p.opts, *p.secondary_opts)]


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command in `errors_reported`."""

    @wraps(command)
    def wrapper(typer_context: typer.Context, **arguments: object) -> None:
        with errors_reported(options_of(typer_context)):
            command(**arguments)

    # Typer passes its context to the parameter that is annotated with that type.
    context = inspect.Parameter(
        "typer_context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context
    )
    signature = inspect.Signature([context, *inspect.signature(command).parameters.values()])
    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    wrapper.__annotations__ = {context.name: typer.Context, **command.__annotations__}
    return wrapper


class ProgressBar(bars.Progress):
    """One bar with a title, the elapsed time and the remaining time."""

    def __init__(self, title: str) -> None:
        columns = bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn()
        super().__init__(title, *columns, bars.TimeRemainingColumn(), console=console)
        self._task = self.add_task(title, total=1)

    def advanced(self, done: float, total: float) -> None:
        """Move the bar. This is a `Progress` callback."""
        self.update(self._task, completed=done, total=total)

    def restart(self, done: float, total: float) -> None:
        """Start the bar at `done`, so that earlier work does not count toward the speed."""
        self.reset(self._task, completed=int(done), total=total)
