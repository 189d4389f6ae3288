"""The `jaxperturb` program. Commands import JAX only when they run, so that --help is quick."""

import atexit
import gc
import os
import sys

import typer

from jaxperturb.cli.attack import AttackCommand, attack
from jaxperturb.cli.cache import cache_programs
from jaxperturb.cli.convert import convert
from jaxperturb.cli.defend import DefendCommand, defend
from jaxperturb.cli.demo import demo
from jaxperturb.cli.evaluate import EvaluateCommand, evaluate
from jaxperturb.cli.explain import ExplainCommand, explain
from jaxperturb.cli.patch import PatchCommand, patch
from jaxperturb.cli.sweep import sweep
from jaxperturb.cli.terminal import reporting_errors
from jaxperturb.cli.train import TrainCommand, train
from jaxperturb.cli.validate import validate
from jaxperturb.environment import leave_memory_for_pytorch, take_own_cards

app = typer.Typer(
    help="Perturb images through a classifier, in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(reporting_errors(demo))
app.command(cls=ExplainCommand)(reporting_errors(explain))
app.command(cls=AttackCommand)(reporting_errors(attack))
app.command(cls=EvaluateCommand)(reporting_errors(evaluate))
app.command(cls=PatchCommand)(reporting_errors(patch))
app.command(cls=DefendCommand)(reporting_errors(defend))
app.command()(reporting_errors(sweep))
app.command()(reporting_errors(convert))
app.command()(reporting_errors(validate))
app.command(cls=TrainCommand)(reporting_errors(train))


def prepare_process() -> None:
    """Settings that a library must leave to the program."""
    leave_memory_for_pytorch()
    take_own_cards()
    # So that --model package.module:function finds the user's files, as `python -m` would.
    sys.path.append(os.getcwd())
    cache_programs()
    # Imports and tracing make millions of objects that live to the end. Searching them for cycles,
    # on the way and again at exit, takes a fifth of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def main() -> None:
    prepare_process()
    app(prog_name="jaxperturb")
