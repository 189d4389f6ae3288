"""Timing a case: medians of interleaved repeats, and first calls in fresh processes."""

import resource
import sys
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from math import inf
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median
from typing import TypeVar

import jax
import torch

from benchmarks.arithmetic import fraction_in_matmuls, operations, peak_flops
from benchmarks.case import OURS, Call
from benchmarks.cases import CASES
from benchmarks.tuning import VARIANTS
from benchmarks.workload import Workload
from jaxperturb.ops.backend import default_device
from jaxperturb.runtime.devices import MEGABYTE
from jaxperturb.types import Json

Result = TypeVar("Result")

# A contender's turn lasts at least this many seconds.
SHORTEST_TURN = 0.5
# A tuned form that takes this many times as long as the fastest form is not timed again.
HOPELESS_RATIO = 1.2


def timed(call: Callable[[], Result]) -> tuple[float, Result]:
    """Return the seconds until a call's work is done in both frameworks, and its result."""
    started = time.perf_counter()
    result = jax.block_until_ready(call())
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def _time_turn(call: Call) -> float:
    """Return the mean seconds of a call in one turn.

    A short call is repeated, since the threads of the contender before it still spin at first.
    """
    seconds = [timed(call)[0]]
    while sum(seconds) < SHORTEST_TURN:
        seconds.append(timed(call)[0])
    return mean(seconds)


def _peak_bytes(workload: Workload) -> int:
    """Return the most memory that this process has used: on the GPU if there is one."""
    if workload.device == "cuda":
        jax_bytes = default_device().memory_stats()["peak_bytes_in_use"]
        return torch.cuda.max_memory_allocated() + jax_bytes
    if sys.platform == "linux":  # where `ru_maxrss` is inherited from the parent
        kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        return 1024 * int(kilobytes)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _first_call(case_name: str, workload: Workload, contender: str) -> dict[str, float]:
    call = CASES[case_name](workload).contenders[contender]()
    seconds, _ = timed(call)
    return {"first_call_seconds": seconds, "peak_megabytes": _peak_bytes(workload) / MEGABYTE}


def _first_call_in_new_process(
    case_name: str, workload: Workload, contender: str
) -> dict[str, float]:
    unloaded = replace(workload)  # a copy without the models that it has cached
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(_first_call, case_name, unloaded, contender).result()


def match_frameworks() -> None:
    """Give both frameworks the same conditions: one device, and the same precision.

    On a GPU, JAX uses TF32 for matrix products as well as for convolutions, so PyTorch may too.
    """
    if jax.local_device_count() > 1:
        jax.config.update("jax_default_device", default_device())
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.benchmark = True


def _time_in_turns(calls: Mapping[str, Call], repeats: int) -> dict[str, list[float]]:
    """Time the calls one after another, `repeats` times over, and return each one's seconds."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        torch_times = [seconds for name in calls if name in VARIANTS for seconds in times[name]]
        fastest_form = min(torch_times, default=inf)
        for name, call in calls.items():
            is_tuned = name in VARIANTS and name != "plain"
            is_hopeless = min(times[name], default=0) >= HOPELESS_RATIO * fastest_form
            if not (is_tuned and is_hopeless):
                times[name].append(_time_turn(call))
    return times


def _baselines(seconds: Mapping[str, float]) -> dict[str, str]:
    """Name the contender behind each baseline: "plain", each peer, and the fastest "tuned" form."""
    baselines = {name: name for name in seconds if name == "plain" or name not in (OURS, *VARIANTS)}
    forms = [name for name in seconds if name in VARIANTS]
    if len(forms) > 1:
        baselines["tuned"] = min(forms, key=lambda name: seconds[name])
    return baselines


def measure(
    case_name: str,
    workload: Workload,
    *,
    repeats: int,
    skip: Collection[str],
    first_calls: bool,
    arithmetic: bool = False,
) -> dict[str, Json]:
    """Check that the contenders of a case agree, and then time them.

    Args:
        case_name: A key of `CASES`.
        workload: The model and the images.
        repeats: How many turns each contender gets. With 0, the run that is checked is reported.
        skip: The contenders to leave out.
        first_calls: Also measure the first call and the peak memory, each in a new process.
        arithmetic: Also compare our time with the machine's peak FLOP/s. This is for a case whose
            unit is one forward and backward pass.

    Returns:
        The figures. Among its "ratios", one over 1 means that jaxperturb is faster.
    """
    case = CASES[case_name](workload)
    calls = {name: set_up() for name, set_up in case.contenders.items() if name not in skip}
    warm_up_seconds = {}
    outputs = {}
    for name, call in calls.items():
        warm_up_seconds[name], outputs[name] = timed(call)
    notes = case.check(outputs)

    times = _time_in_turns(calls, repeats)
    if repeats < 1:
        times = {name: [warm_up_seconds[name]] for name in calls}
    seconds = {name: median(times[name]) for name in calls}
    baselines = _baselines(seconds)
    figures = {
        name: {"seconds": times[name], "milliseconds_per_unit": 1000 * seconds[name] / case.units}
        for name in calls
    }
    efficiency = {}
    if arithmetic:
        efficiency["floor"] = 1000 * operations(workload) / peak_flops(workload.device)
        efficiency["in_products"] = fraction_in_matmuls(calls[OURS])
    if first_calls:
        for name in {OURS, *baselines} - {"tuned"}:
            figures[name] |= _first_call_in_new_process(case_name, workload, name)
    return {
        **efficiency,
        "case": case_name,
        "model": workload.name,
        "size": workload.size,
        "work": case.work,
        "contenders": figures,
        "baselines": baselines,
        "ratios": {baseline: seconds[name] / seconds[OURS] for baseline, name in baselines.items()},
        "notes": notes or {},
    }
