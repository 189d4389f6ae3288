"""What a benchmark is made of."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.tuning import VARIANTS
from benchmarks.workload import Workload

OURS = "jaxperturb"


class Case(NamedTuple):
    """One job, done by several contenders.

    Attributes:
        work: What one call does, in words.
        units: The count that times are divided by, such as passes through the network.
        contenders: Each builds, untimed, the call to time.
        check: Takes each contender's result, and raises if they do not agree. It may return notes.
    """

    work: str
    units: float
    contenders: dict[str, Callable[[], Callable[[], Any]]]
    check: Callable[[dict[str, Any]], dict[str, Any] | None]


def torch_contenders(workload: Workload, run: Callable[[Any], Any]) -> dict[str, Callable]:
    """`run(module)` on the plain module and on each tuned form of it."""

    def build(tune: Callable) -> Callable[[], Any]:
        return partial(run, tune(workload.module, workload.tensor(workload.images(1))))

    return {name: partial(build, tune) for name, tune in VARIANTS.items()}


def require_close(what: str, actual: Any, expected: Any, tolerance: float) -> None:
    error = np.linalg.norm(np.asarray(actual) - np.asarray(expected)) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise AssertionError(f"{what} differs by {error:.1e}, over {tolerance:g}; not timing it.")
