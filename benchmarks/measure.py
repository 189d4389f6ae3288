"""Timing: first calls in fresh processes, then interleaved repeats and their medians."""

import resource
import sys
import time
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from math import inf
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median
from typing import Any

import jax
import torch

from benchmarks.arithmetic import operations, peak_rate, share_in_products
from benchmarks.case import OURS
from benchmarks.cases import CASES
from benchmarks.tuning import VARIANTS
from benchmarks.workload import Workload
from jaxperturb.runtime.devices import MEGABYTE, default_device

SHORTEST_TURN = 0.5


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = jax.block_until_ready(call())
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def _turn(call: Callable[[], Any]) -> float:
    """Seconds for each call. A short one is repeated: the last contender's threads still spin."""
    times = [timed(call)[0]]
    while sum(times) < SHORTEST_TURN:
        times.append(timed(call)[0])
    return mean(times)


def _peak_bytes(workload: Workload) -> int:
    if workload.device == "cuda":
        return (
            torch.cuda.max_memory_allocated() + default_device().memory_stats()["peak_bytes_in_use"]
        )
    if sys.platform == "linux":  # where `ru_maxrss` is inherited from the parent
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _first_call(case: str, workload: Workload, contender: str) -> dict[str, float]:
    seconds, _ = timed(CASES[case](workload).contenders[contender]())
    return {"first_call_seconds": seconds, "peak_megabytes": _peak_bytes(workload) / MEGABYTE}


def _in_fresh_process(case: str, workload: Workload, contender: str) -> dict[str, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_first_call, case, replace(workload), contender).result()


def match_frameworks() -> None:
    """One device for each. On a GPU, JAX uses TF32 for products as well as for convolutions."""
    if jax.local_device_count() > 1:
        jax.config.update("jax_default_device", default_device())
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True


def _rounds(calls: dict[str, Callable[[], Any]], repeats: int) -> dict[str, list[float]]:
    """Seconds, in turn. A tuned form that is a fifth behind the best one is not run again."""
    times: dict[str, list[float]] = {label: [] for label in calls}
    for _ in range(repeats):
        best = min((min(times[n], default=inf) for n in calls if n in VARIANTS), default=inf)
        for label, call in calls.items():
            if (
                label == "plain"
                or label not in VARIANTS
                or min(times[label], default=0) < 1.2 * best
            ):
                times[label].append(_turn(call))
    return times


def measure(
    name: str,
    workload: Workload,
    *,
    repeats: int,
    skip: Collection[str],
    first_calls: bool,
    arithmetic: bool = False,
) -> dict[str, Any]:
    """Check one case, and time it. A ratio over 1 means that jaxperturb is faster.

    `arithmetic` is for a case whose unit is one pass forward and back.
    """
    case = CASES[name](workload)
    calls = {label: build() for label, build in case.contenders.items() if label not in skip}
    first = {label: timed(call) for label, call in calls.items()}
    notes = case.check({label: result for label, (_, result) in first.items()})
    times = {label: own or [first[label][0]] for label, own in _rounds(calls, repeats).items()}
    seconds = {label: median(own) for label, own in times.items()}

    baselines = {
        label: label for label in calls if label == "plain" or label not in (OURS, *VARIANTS)
    }
    if len(variants := [label for label in calls if label in VARIANTS]) > 1:
        baselines["tuned"] = min(variants, key=seconds.__getitem__)
    contenders = {
        label: {
            "seconds": times[label],
            "milliseconds_per_unit": 1000 * seconds[label] / case.units,
        }
        for label in calls
    }
    limits = {}
    if arithmetic:
        limits["floor"] = 1000 * operations(workload) / peak_rate(workload.device)
        limits["in_products"] = share_in_products(calls[OURS])
    for label in {OURS, *baselines} - {"tuned"} if first_calls else ():
        contenders[label] |= _in_fresh_process(name, workload, label)
    return {
        **limits,
        "case": name,
        "model": workload.name,
        "size": workload.size,
        "work": case.work,
        "contenders": contenders,
        "baselines": baselines,
        "ratios": {kind: seconds[label] / seconds[OURS] for kind, label in baselines.items()},
        "notes": notes or {},
    }
