"""Choosing the CUDA extra, a process's cards, and how JAX takes their memory."""

import os
import subprocess
from pathlib import Path

import pytest

from jaxperturb.environment import leave_memory_for_pytorch, take_own_cards

ROOT = Path(__file__).parents[1]


@pytest.fixture
def variables(monkeypatch):
    own = {"PATH": os.environ["PATH"]}
    monkeypatch.setattr(os, "environ", own)
    return own


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(output, code=0):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\nprintf '{output}'\nexit {code}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


@pytest.mark.parametrize(
    ("output", "extras"),
    [
        ("580.65.06, 9.0\\n580.65.06, 9.0\\n", "dev,cuda"),
        ("590.1, 12.0\\n", "dev,cuda"),
        ("570.172.08, 8.6\\n", "dev,cuda12"),
        ("580.65.06, 7.0\\n", "dev,cuda12"),
        ("NVIDIA-SMI has failed\\n", "dev"),
    ],
)
def test_make_installs_the_jax_that_the_card_needs(output, extras, nvidia_smi, tmp_path):
    nvidia_smi(output)
    (tmp_path / ".installed-other").touch()  # an install with other extras does not count
    command = "make", "--dry-run", "demo", f"VENV={tmp_path}"
    plain = {"PATH": os.environ["PATH"]}  # without the variables of a make that runs the tests
    planned = subprocess.run(command, cwd=ROOT, env=plain, capture_output=True, text=True)
    assert f'--editable ".[{extras}]"' in planned.stdout


def _slurm(tasks, node, rank):
    return {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": node, "SLURM_LOCALID": rank}


@pytest.mark.parametrize(
    ("launcher", "visible", "own"),
    [
        ({}, "0,1,2,3", "0,1,2,3"),
        ({"LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4"}, "4,5,6,7", "6"),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}, "0,1", "0,1"),
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, "0,1,2,3", "1,3"),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "3", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "0,1", "1"),
        (_slurm("4(x2),1", "1", "3"), "0,1,2,3", "3"),
        (_slurm("4(x2),1", "2", "0"), "0,1,2,3", "0,1,2,3"),
        (_slurm("4", "0", "3"), "0", "0"),  # Slurm has bound a card to each task already
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, "", ""),
    ],
)
def test_the_local_rank_picks_its_cards(launcher, visible, own, variables):
    variables.update(launcher, CUDA_VISIBLE_DEVICES=visible)
    take_own_cards()
    assert variables["CUDA_VISIBLE_DEVICES"] == own


@pytest.mark.parametrize(("code", "own"), [(0, "GPU-b"), (9, None)])
def test_without_a_list_of_cards_the_driver_is_asked(code, own, nvidia_smi, monkeypatch):
    nvidia_smi("GPU-a\\nGPU-b\\n", code)
    launcher = {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "PATH": os.environ["PATH"]}
    monkeypatch.setattr(os, "environ", launcher)
    take_own_cards()
    assert launcher.get("CUDA_VISIBLE_DEVICES") == own


@pytest.mark.parametrize(
    ("chosen", "preallocates"),
    [
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.9"}, None),
    ],
)
def test_jax_leaves_memory_for_pytorch_unless_the_user_has_chosen(chosen, preallocates, variables):
    variables.update(chosen)
    leave_memory_for_pytorch()
    assert variables.get("XLA_PYTHON_CLIENT_PREALLOCATE") == preallocates
