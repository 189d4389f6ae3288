"""The memory and the cores that a container or a batch job allows this process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import ceil, inf
from pathlib import Path

# Linux lists a process's control groups (cgroups) here, and keeps their limits there.
_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def _cgroup_values(controller: str, *file_names: str) -> Iterator[list[str]]:
    """Yield the words in these files, for the process's cgroup and each above it that has them.

    Version 2 of cgroups has one tree of groups, and version 1 has a tree for each controller.
    """
    lines = _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.is_file() else []
    for line in lines:
        _, controllers, group_name = line.split(":", 2)
        is_version_2 = not controllers
        if is_version_2 or controller in controllers.split(","):
            own_group = Path(group_name.lstrip("/"))
            for group in (own_group, *own_group.parents):
                folder = _GROUPS / controllers / group
                with suppress(OSError):
                    yield " ".join((folder / name).read_text() for name in file_names).split()


def _slurm_number(name: str) -> int:
    """Read one of Slurm's environment variables. It counts as 0 if it is not set."""
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0


@cache
def memory_limit() -> float:
    """Return the tightest limit in bytes, or infinity if there is none.

    Slurm's variables count too, since not every site sets up cgroups.
    """
    values = [
        *_cgroup_values("memory", "memory.max"),
        *_cgroup_values("memory", "memory.limit_in_bytes"),
    ]
    limits = [float(limit) for limit, *_ in values if limit != "max"]
    slurm_megabytes = _slurm_number("MEM_PER_NODE")
    if not slurm_megabytes:
        slurm_megabytes = _slurm_number("MEM_PER_CPU") * _slurm_number("CPUS_ON_NODE")
    if slurm_megabytes:
        limits.append(slurm_megabytes * 2**20)
    return min(limits, default=inf)


@cache
def core_limit() -> float:
    """Return the tightest quota of processor time in whole cores, or infinity if there is none."""
    values = [
        *_cgroup_values("cpu", "cpu.max"),
        *_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    quotas = [
        ceil(int(quota) / int(period)) for quota, period in values if quota not in ("max", "-1")
    ]
    return min(quotas, default=inf)
