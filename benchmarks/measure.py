"""Timing: first calls in fresh processes, then interleaved repeats and their medians."""

import resource
import sys
import time
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import jax
import torch

from benchmarks.case import OURS
from benchmarks.cases import CASES
from benchmarks.tuning import VARIANTS
from benchmarks.workload import Workload
from jaxperturb.ops.devices import MEGABYTE, default_device


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = jax.block_until_ready(call())
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def _peak_bytes(workload: Workload) -> int:
    if workload.device == "cuda":
        return (
            torch.cuda.max_memory_allocated() + default_device().memory_stats()["peak_bytes_in_use"]
        )
    if sys.platform == "linux":  # where `ru_maxrss` is inherited from the parent
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _first_call(case: str, workload: Workload, contender: str) -> dict[str, float]:
    seconds, _ = _timed(CASES[case](workload).contenders[contender]())
    return {"first_call_seconds": seconds, "peak_megabytes": _peak_bytes(workload) / MEGABYTE}


def _in_fresh_process(case: str, workload: Workload, contender: str) -> dict[str, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_first_call, case, replace(workload), contender).result()


def measure(
    name: str, workload: Workload, *, repeats: int, skip: Collection[str], first_calls: bool
) -> dict[str, Any]:
    """Check one case, and time it. A ratio over 1 means that jaxperturb is faster."""
    case = CASES[name](workload)
    calls = {label: build() for label, build in case.contenders.items() if label not in skip}
    first = {label: _timed(call) for label, call in calls.items()}
    notes = case.check({label: result for label, (_, result) in first.items()})
    rounds = [{label: _timed(call)[0] for label, call in calls.items()} for _ in range(repeats)]
    rounds = rounds or [{label: seconds for label, (seconds, _) in first.items()}]
    seconds = {label: median(times[label] for times in rounds) for label in calls}

    baselines = {
        label: label for label in calls if label == "plain" or label not in (OURS, *VARIANTS)
    }
    if len(variants := [label for label in calls if label in VARIANTS]) > 1:
        baselines["tuned"] = min(variants, key=seconds.__getitem__)
    contenders = {
        label: {
            "seconds": [times[label] for times in rounds],
            "milliseconds_per_unit": 1000 * seconds[label] / case.units,
        }
        for label in calls
    }
    for label in {OURS, *baselines.values()} if first_calls else ():
        contenders[label] |= _in_fresh_process(name, workload, label)
    return {
        "case": name,
        "model": workload.name,
        "size": workload.size,
        "work": case.work,
        "contenders": contenders,
        "baselines": baselines,
        "ratios": {kind: seconds[label] / seconds[OURS] for kind, label in baselines.items()},
        "notes": notes or {},
    }
