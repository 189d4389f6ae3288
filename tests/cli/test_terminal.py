"""The library's keywords reach a command's user as options."""

import pytest
import typer
from typer.testing import CliRunner

from jaxperturb.cli.terminal import as_options, reporting_errors


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Give `label_offset`.", "Give --label-offset."),
        ("`label_offset=-1` or `overwrite=True`", "--label-offset -1 or --overwrite"),
        ("`overwrite=False`", "--no-overwrite"),
        ('`method="fool"`', "--method fool"),
        ("`pixel_range=(0, 4095)`", "--pixel-range 0,4095"),
        ("`run_files`, `eps=1` and `inputs`", "`run_files`, `eps=1` and `inputs`"),
    ],
)
def test_only_the_running_commands_options_are_rewritten(message, shown):
    def command(
        inputs: str,
        label_offset: int = 0,
        overwrite: bool = False,
        method: str = "",
        pixel_range: str = "",
    ):
        raise OSError(message)

    app = typer.Typer()
    app.command()(reporting_errors(command))
    result = CliRunner().invoke(app, ["photos"])
    assert (result.exit_code, result.output) == (2, f"Error: {shown}\n")
    assert as_options(message) == message
