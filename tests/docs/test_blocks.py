"""Every `python` and `sh` block of the README and the docs runs as written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import QUICK_FLAGS
from tests.docs.pages import PAGES, ROOT, blocks, prose

SAMPLE_FILES = ROOT / "docs/sample-files.md"
# It starts in an empty folder. Every other page starts with the files that SAMPLE_FILES makes.
TUTORIAL = ROOT / "docs/tutorial.md"

RUN = {"python", "sh"}
# For formulas, output and the contents of files.
NOT_CODE = {"text", "json", "csv"}
# A block fenced as `sh not-run` is allowed only if each of its commands has a reason here.
NOT_RUN = {
    "make gpu-compile": "It takes ten minutes. CI runs a part of it.",
    "make gpu-report": "It is for a card, and runs tests itself.",
    "make demo": "It installs the environment. `make test-wheel` runs the demo.",
    "make test": "CI runs it itself.",
    "source .venv/bin/activate": "These tests put their own environment on the PATH instead.",
    "srun jaxperturb evaluate val/ --out /shared/run --cluster auto": "It needs Slurm.",
    "srun jaxperturb train -d cifar10 --cluster auto@node1:8476": "It needs Slurm.",
}
LOOKS_LIKE_CODE = re.compile(
    r"^ *(\$ |>>> |(jaxperturb|python|make|pip|import) [\w.-]|(\w+ = )?(jp|tb)\.\w+\()",
    re.MULTILINE,
)

PAGES_WITH_CODE = [
    page
    for page in PAGES
    if page != SAMPLE_FILES and any(block.language in RUN for block in blocks(page))
]


def commands_not_run(page):
    """Return the lines of the page's `sh not-run` blocks, without comments."""
    code = "".join(block.code for block in blocks(page) if block.language == "sh not-run")
    return {line.partition("#")[0].strip() for line in code.splitlines()} - {""}


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """A reader's environment variables: the virtual environment is active, and the cache is on."""
    variables = dict(os.environ)
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    # For this checkout's code, and for what the pages run from the root of a clone.
    variables["PYTHONPATH"] = str(ROOT)
    variables["JAXPERTURB_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # conftest.py makes compiling quicker, which readers do not.
    flags = variables["XLA_FLAGS"].split()
    variables["XLA_FLAGS"] = " ".join(flag for flag in flags if flag not in QUICK_FLAGS)
    return variables


def run_page(page, folder, environment):
    """Run the page in a new process, so that no test's settings reach it, and none leak from it."""
    return subprocess.run(
        [sys.executable, "-u", "-m", "tests.docs.run_page", page],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
    ).returncode


@pytest.fixture(scope="session")
def sample_files(tmp_path_factory, environment):
    folder = tmp_path_factory.mktemp("sample-files")
    assert run_page(SAMPLE_FILES, folder, environment) == 0
    return folder


@pytest.mark.docs
@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_a_page_runs_as_written(page, tmp_path, environment, sample_files):
    if page != TUTORIAL:
        shutil.copytree(sample_files, tmp_path, dirs_exist_ok=True)
    assert run_page(page, tmp_path, environment) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_goes_unchecked(page):
    for block in blocks(page):
        assert block.language in {*RUN, *NOT_CODE, "sh not-run"}, f"line {block.line}"
        if block.language in NOT_CODE:
            assert not LOOKS_LIKE_CODE.search(block.code), f"line {block.line}"
    indented = [line for line in prose(page).splitlines() if line.startswith("    ")]
    assert not LOOKS_LIKE_CODE.search("\n".join(indented))


def test_every_command_that_is_not_run_has_a_reason():
    assert set().union(*map(commands_not_run, PAGES)) == set(NOT_RUN)


@pytest.mark.parametrize(
    ("language", "code", "passes"),
    [
        ("python", "assert name == 1 and open('made').read() == 'here'", True),
        ("python", "undefined", False),
        ("sh", "false\ntrue", False),
        ("sh", "false | cat", False),
    ],
)
def test_blocks_share_their_state_and_any_error_fails(
    language, code, passes, tmp_path, environment
):
    page = tmp_path / "page.md"
    start = "```python\nname = 1\n```\n\n```sh\nprintf here > made\n```\n\n"
    page.write_text(f"{start}```{language}\n{code}\n```\n")
    assert (run_page(page, tmp_path, environment) == 0) == passes
