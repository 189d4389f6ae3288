"""The variables that JAX reads when it first opens a card. This module does not import JAX."""

import os
import re
import subprocess
from collections.abc import Mapping
from shutil import which

# With any of these, the user has said how JAX is to take memory.
_MEMORY_VARIABLES = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)
# The variables with a process's rank on its host, and the count of processes there.
_LOCAL_RANKS = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)


def leave_memory_for_pytorch() -> None:
    """Have JAX take a card's memory as it needs it, and not three quarters at once."""
    if not any(name in os.environ for name in _MEMORY_VARIABLES):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def _local_place(variables: Mapping[str, str]) -> tuple[int, int]:
    """Return this process's rank on its host, and the count of processes there."""
    for rank, count in _LOCAL_RANKS:
        if rank in variables and count in variables:
            return int(variables[rank]), int(variables[count])
    if "SLURM_STEP_TASKS_PER_NODE" not in variables:
        return 0, 1
    # "2(x3),1" means two tasks on each of three nodes, and one on a fourth.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return int(variables["SLURM_LOCALID"]), counts[int(variables["SLURM_NODEID"])]


def _visible_cards() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [card for card in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if card]
    if not which("nvidia-smi"):
        return []
    query = "nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"
    listed = subprocess.run(query, capture_output=True, text=True, check=False)
    return listed.stdout.split() if listed.returncode == 0 else []


def take_own_cards() -> None:
    """Where a launcher has started several processes on this host, divide its cards among them."""
    rank, count = _local_place(os.environ)
    if count > 1 and (cards := _visible_cards()):
        own = cards[rank::count] if len(cards) >= count else [cards[rank % len(cards)]]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own)
