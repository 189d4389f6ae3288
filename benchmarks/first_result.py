"""The time that a one-image command takes, imports included, beside a PyTorch script's."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from jaxperturb.io.images import sample_photograph

PROGRAM = sys.executable, "-m", "jaxperturb"
COMMANDS = {"grad-cam": "explain", "pgd": "attack"}


def time_command(*command: object, cache: Path | None = None) -> float:
    """Run a command, and return its seconds. `cache` is jaxperturb's, which is off by default."""
    variables = os.environ | {"JAXPERTURB_CACHE": str(cache or "off")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), env=variables, check=True, capture_output=True)
    return time.perf_counter() - started


def first_and_again(*arguments: object) -> list[float]:
    """Time a command of ours with an empty cache, and then again into a new run folder."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        return [
            time_command(*PROGRAM, *arguments, "--out", folder / out, cache=folder / "cache")
            for out in ("first", "again")
        ]


def one_round(method: str, model: str) -> list[float]:
    """Return the seconds of the PyTorch script, of our first run and of our repeated run."""
    script = Path(__file__).with_name("pytorch_script.py")
    photograph = sample_photograph()
    with tempfile.TemporaryDirectory() as name:
        theirs = time_command(
            sys.executable, "-P", script, method, model, photograph, f"{name}/out.png"
        )
    ours = first_and_again(COMMANDS[method], photograph, "--method", method, "--model", model)
    return [theirs, *ours]


def medians(method: str, model: str, repeats: int) -> list[float]:
    """Return the median of each of `one_round`'s three times."""
    rounds = [one_round(method, model) for _ in range(repeats)]
    return [median(seconds) for seconds in zip(*rounds, strict=True)]
