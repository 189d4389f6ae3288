"""What the commands show: errors, exit codes and progress."""

import dis
import os
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any

import typer
from rich import progress as bars
from rich.console import Console

SOME_FAILED, BAD_INPUT, BUG = 1, 2, 3

# File and class names are text, never markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _is_refusal(error: Exception) -> bool:
    """Whether a `raise` in our own code made the error, and not a call that failed."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or not isinstance(error, ValueError | TypeError | FloatingPointError):
        return False
    package = last.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return package in ("jaxperturb", "torch_bridge") and instruction == "RAISE_VARARGS"


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """A fault in the input or on disk ends in one message. Any other shows its traceback."""

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        try:
            command(**arguments)
        except (typer.Exit, typer.Abort):
            raise
        except Exception as error:
            is_expected = isinstance(error, OSError | MemoryError) or _is_refusal(error)
            if not is_expected or os.environ.get("JAXPERTURB_TRACEBACK"):
                console.print("".join(traceback.format_exception(error)))
            if is_expected:
                console.print(f"Error: {error}", style="red")
                raise typer.Exit(BAD_INPUT) from error
            console.print(
                "This error was not expected. Unless it comes from your own model's code, it is a "
                "bug in jaxperturb. Please report it with the traceback above.",
                style="red",
            )
            raise typer.Exit(BUG) from error

    return wrapper


class ProgressBar(bars.Progress):
    def __init__(self, title: str) -> None:
        columns = bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn()
        super().__init__(title, *columns, bars.TimeRemainingColumn(), console=console)
        self._task = self.add_task(title, total=1)

    def advanced(self, done: float, total: float) -> None:
        self.update(self._task, completed=done, total=total)

    def restart(self, done: float, total: float) -> None:
        """So that earlier work does not count toward the speed."""
        self.reset(self._task, completed=int(done), total=total)
