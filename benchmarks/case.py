"""What a benchmark is made of: a Case, in which several contenders do the same job."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from benchmarks.tuning import VARIANTS, Tuner
from benchmarks.workload import Workload

OURS = "jaxperturb"

# What a contender computes. Its type differs from case to case, and between the frameworks.
Output: TypeAlias = Any
# The call that is timed.
Call: TypeAlias = Callable[[], Output]
# One implementation of a job. It does its set-up, which is not timed, and returns the call.
Contender: TypeAlias = Callable[[], Call]


class Case(NamedTuple):
    """One job, done by several contenders.

    Attributes:
        work: What one call does, in words.
        units: The count that times are divided by, such as passes through the network.
        contenders: By name. Ours is `OURS`, and eager PyTorch is "plain".
        check: Takes each contender's output by name, and raises an error if they do not agree.
            It may return a note for each, to print beside its time.
    """

    work: str
    units: float
    contenders: Mapping[str, Contender]
    check: Callable[[dict[str, Output]], dict[str, str] | None]


def after_conversion(workload: Workload, call: Call) -> Contender:
    """Return a contender that converts the workload's model in its set-up, and not in `call`."""

    def set_up() -> Call:
        _ = workload.model  # converted at this first use
        return call

    return set_up


def torch_contenders(
    workload: Workload, run: Callable[[nn.Module], Output]
) -> dict[str, Contender]:
    """Return contenders that call `run` on the plain module and on each tuned form of it."""

    def set_up(tune: Tuner) -> Call:
        example = workload.tensor(workload.images(1))
        return partial(run, tune(workload.module, example))

    return {name: partial(set_up, tune) for name, tune in VARIANTS.items()}


def require_close(what: str, actual: ArrayLike, expected: ArrayLike, tolerance: float) -> None:
    """Raise an error unless the relative L2 error is within `tolerance`. NaN is not."""
    error = np.linalg.norm(np.asarray(actual) - np.asarray(expected)) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise AssertionError(f"{what} differs by {error:.1e}, over {tolerance:g}; not timing it.")
