import csv
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from jaxperturb.cli.app import app


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the program in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        result = CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run


@pytest.fixture
def photo(tmp_path):
    def write(name, seed=0, size=(20, 24)):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(path, "PNG")
        return name

    return write


@pytest.fixture
def table(tmp_path):
    def read(name):
        with open(tmp_path / name, newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    return read


@pytest.fixture
def launch(tmp_path, tmp_path_factory, monkeypatch):
    """Starts the program as a process of its own, with a cache that the tests share."""
    monkeypatch.chdir(tmp_path)
    processes = []

    def start(*arguments, **variables):
        cache = {"JAXPERTURB_CACHE": str(tmp_path_factory.getbasetemp() / "cache")}
        processes.append(
            subprocess.Popen(
                [sys.executable, "-m", "jaxperturb", *map(str, arguments)],
                env=os.environ | cache | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()
