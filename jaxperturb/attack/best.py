"""The best point of one attempt, and of all attempts on an image."""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.attack.result import has_nan
from jaxperturb.checks import as_floats
from jaxperturb.engine.task import Task
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.runtime.transfers import copy_rows, empty_on_host
from jaxperturb.types import AnyArray, PyTree

# The score of a point that a fresh forward pass has confirmed as a success.
CONFIRMED = np.inf


class Record(NamedTuple):
    """What one attempt on one image has seen.

    Attributes:
        best: The point with the highest score.
        score: That score.
        claims_success: Whether that point succeeded, in the precision of the search.
        points: How many points were measured, the start included.
        won: Whether the attempt has succeeded by enough to stop.
        nonfinite: Whether a loss or gradient was NaN or infinite.
        zero_gradient: Whether the latest gradient was zero everywhere.
        distance: That of `best` from the image, once the attempt is over.
    """

    best: AnyArray
    score: AnyArray
    claims_success: AnyArray
    points: AnyArray
    won: AnyArray
    nonfinite: AnyArray
    zero_gradient: AnyArray
    distance: AnyArray | None = None

    @classmethod
    def at_start(cls, x: Array) -> Record:
        no = jnp.bool(False)
        return cls(
            best=x,
            score=jnp.float32(-np.inf),
            claims_success=no,
            points=jnp.int32(0),
            won=no,
            nonfinite=no,
            zero_gradient=no,
        )


class Best(NamedTuple):
    """For each image, the best point of all attempts so far.

    On the host the fields are NumPy arrays that are updated in place. Under `jit` they are JAX
    arrays, and `xp` is then `jax.numpy`.
    """

    adversarial: PyTree
    distance: PyTree
    logits: PyTree
    score: PyTree
    steps: PyTree
    nonfinite: PyTree
    zero_gradient: PyTree

    @classmethod
    def untouched(cls, tasks: Task, xp: ModuleType = np) -> Best:
        """Before any attempt, the best points are the images themselves.

        The host does not copy them, as most are replaced. Call `restore` on those that are not.
        """
        count = len(tasks.target)
        return cls(
            adversarial=empty_on_host(tasks.image.shape, np.float32) if xp is np else tasks.image,
            distance=xp.zeros(count, np.float32),
            logits=xp.array(tasks.logits),
            score=xp.full(count, -np.inf, np.float32),
            steps=xp.zeros(count, np.int32),
            nonfinite=xp.zeros(count, bool),
            zero_gradient=xp.zeros(count, bool),
        )

    @property
    def survives(self) -> np.ndarray:
        """For each image, whether no success has been confirmed."""
        return self.score < CONFIRMED

    def _compared(
        self, record: Record, logits: AnyArray, is_confirmed: AnyArray, xp: ModuleType
    ) -> tuple[Best, PyTree]:
        """Add an attempt to all fields but `adversarial`. Also return where its point is better."""
        score = xp.where(is_confirmed, CONFIRMED, record.score)
        is_better = score > self.score
        compared = self._replace(
            distance=xp.where(is_better, record.distance, self.distance),
            logits=xp.where(is_better[:, None], logits, self.logits),
            score=xp.where(is_better, score, self.score),
            steps=self.steps + record.points - 1,
            nonfinite=self.nonfinite | record.nonfinite | has_nan(logits),
            zero_gradient=self.zero_gradient | record.zero_gradient,
        )
        return compared, is_better

    def merged(self, record: Record, logits: Array, is_confirmed: AnyArray) -> Best:
        """Under `jit`, add one attempt, whose best points have these fresh `logits`."""
        best, is_better = self._compared(record, logits, is_confirmed, jnp)
        points = jnp.where(is_better[:, None, None, None], record.best, self.adversarial)
        return best._replace(adversarial=points)

    def merge(
        self, rows: np.ndarray, record: Record, logits: np.ndarray, is_confirmed: np.ndarray
    ) -> None:
        """On the host, add one attempt on these rows in place."""
        before = take_rows(self._replace(adversarial=None), rows)
        after, is_better = before._compared(record, logits, is_confirmed, np)
        for whole, part in zip(self[1:], after[1:], strict=True):
            whole[rows] = part
        points = record.best if is_better.all() else record.best[is_better]
        copy_rows(self.adversarial, rows[is_better], np.asarray(points))

    def restore(self, tasks: Task, is_restored: np.ndarray) -> None:
        """Make the images themselves the best points of these rows."""
        for row in np.flatnonzero(is_restored):
            self.adversarial[row] = as_floats(tasks.image[row])
        self.logits[is_restored] = tasks.logits[is_restored]

    def confirm(
        self, rows: np.ndarray, adversarial: np.ndarray, logits: np.ndarray, distance: np.ndarray
    ) -> None:
        """Record successes that were found in another way than by an attempt."""
        self.adversarial[rows] = adversarial
        self.logits[rows] = logits
        self.distance[rows] = distance
        self.score[rows] = CONFIRMED
