"""The `jaxperturb` program."""

import os

import typer

from jaxperturb.cli.common import reporting_errors
from jaxperturb.cli.demo import demo
from jaxperturb.cli.explain import explain

app = typer.Typer(
    help="Perturb images through a classifier, in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (demo, explain):
    app.command()(reporting_errors(_command))


def main() -> None:
    # JAX would take three quarters of the card at once, and starve PyTorch beside it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    app(prog_name="jaxperturb")
