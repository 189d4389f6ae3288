"""What the commands show: errors, exit codes and progress."""

from collections.abc import Callable
from functools import wraps
from typing import Any
from zipfile import BadZipFile

import typer
from rich import progress as bars
from rich.console import Console

SOME_FAILED, BAD_INPUT = 1, 2

# File and class names are text, never markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Faults in the input or on disk end in one message and exit code 2, not in a traceback."""

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        try:
            command(**arguments)
        except (ValueError, OSError, FloatingPointError, MemoryError, BadZipFile) as error:
            console.print(f"Error: {error}", style="red")
            raise typer.Exit(BAD_INPUT) from error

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
