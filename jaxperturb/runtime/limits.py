"""The memory and the cores that a container or a batch job allows this process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import ceil, inf
from pathlib import Path

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _values(controller: str, *names: str) -> Iterator[list[str]]:
    """The words of these files in the process's control group and each above it, where it has them.

    Version 2 has one tree of groups, and version 1 a tree for each controller.
    """
    lines = _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.is_file() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError):
                    texts = [(_GROUPS / controllers / folder / name).read_text() for name in names]
                    yield " ".join(texts).split()


@cache
def memory_limit() -> float:
    """In bytes. Slurm's variables count too, since not every site sets up control groups."""
    found = [*_values("memory", "memory.max"), *_values("memory", "memory.limit_in_bytes")]
    limits = [float(limit) for limit, *_ in found if limit != "max"]
    node, core, cores = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return min([*limits, 2**20 * (node or core * cores or inf)])


@cache
def core_limit() -> float:
    """The quota of processor time, in cores."""
    found = [*_values("cpu", "cpu.max"), *_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    quotas = [
        ceil(int(quota) / int(period)) for quota, period in found if quota not in ("max", "-1")
    ]
    return min(quotas, default=inf)
