"""Running a series of attempts on a batch, and keeping each image's best point."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.attack.result import has_nan, succeeds
from jaxperturb.checks import round_to_8_bit
from jaxperturb.engine.queue import Queue
from jaxperturb.engine.search import IMAGE_COPIES
from jaxperturb.engine.settings import MAX_STEPS
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier, predict_chunk
from jaxperturb.model.frozen import LONG_JOB
from jaxperturb.runtime.chunks import map_chunks, part_of, take_rows
from jaxperturb.runtime.compilation import Programs
from jaxperturb.runtime.schedule import plan
from jaxperturb.types import AnyArray, Progress, PyTree

if TYPE_CHECKING:
    from jaxperturb.attack.method import AttackMethod

# Most attacks end early, so one needs room for this many passes to count as a long job.
_LONG_ATTACK = 128
# The score of a point that a fresh forward pass has confirmed as a success.
CONFIRMED = np.inf


class Record(NamedTuple):
    """What one attempt on one image has seen.

    Attributes:
        best: The point with the highest score.
        score: That score.
        points: How many points were measured, the start included.
        won: Whether the attempt has succeeded by enough to stop.
        nonfinite: Whether a loss or gradient was NaN or infinite.
        zero_gradient: Whether the latest gradient was zero everywhere.
    """

    best: AnyArray
    score: AnyArray
    points: AnyArray
    won: AnyArray
    nonfinite: AnyArray
    zero_gradient: AnyArray

    @classmethod
    def at_start(cls, x: Array) -> Record:
        no = jnp.bool(False)
        return cls(x, jnp.float32(-np.inf), jnp.int32(0), won=no, nonfinite=no, zero_gradient=no)


class Best(NamedTuple):
    """For each image, the best point of all attempts so far.

    On the host the fields are NumPy arrays that are updated in place. Under `jit` they are JAX
    arrays, and `xp` is then `jax.numpy`.
    """

    adversarial: PyTree
    logits: PyTree
    score: PyTree
    steps: PyTree
    nonfinite: PyTree
    zero_gradient: PyTree

    @classmethod
    def untouched(cls, tasks: Task, xp: ModuleType = np) -> Best:
        """Before any attempt, the best points are the images themselves."""
        count = len(tasks.target)
        return cls(
            adversarial=xp.array(tasks.image),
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

    def merged(
        self, record: Record, logits: AnyArray, is_confirmed: AnyArray, xp: ModuleType = np
    ) -> Best:
        """Add one attempt, whose best points have these fresh `logits`."""
        score = xp.where(is_confirmed, CONFIRMED, record.score)
        is_better = score > self.score
        return Best(
            adversarial=xp.where(is_better[:, None, None, None], record.best, self.adversarial),
            logits=xp.where(is_better[:, None], logits, self.logits),
            score=xp.where(is_better, score, self.score),
            steps=self.steps + record.points - 1,
            nonfinite=self.nonfinite | record.nonfinite | has_nan(logits),
            zero_gradient=self.zero_gradient | record.zero_gradient,
        )

    def confirm(self, rows: np.ndarray, adversarial: np.ndarray, logits: np.ndarray) -> None:
        """Record successes that were found in another way than by an attempt."""
        self.adversarial[rows] = adversarial
        self.logits[rows] = logits
        self.score[rows] = CONFIRMED


class Attacker:
    """Attacks rows of one batch again and again, with the same compiled programs."""

    def __init__(
        self,
        model: Classifier,
        tasks: Task,
        key: Array,
        ids: np.ndarray,
        samples: int,
        chunk_size: int | None,
        planned: Sequence[AttackMethod],
    ) -> None:
        """`planned` holds every attempt that an image may get, which tells how long the job is."""
        count = len(ids)
        self.tasks = tasks
        self.key = key
        self.ids = ids
        self.capacity = model.capacity(tasks.image.shape[1:], IMAGE_COPIES)
        passes = count * samples * sum(int(attempt.steps) for attempt in planned)
        may_end_early = any(attempt.early_exit for attempt in planned)
        # A short job shares the frozen form of the verdicts, which saves deriving a second one.
        long_job = count >= LONG_JOB or passes >= (_LONG_ATTACK if may_end_early else LONG_JOB)
        single_image = long_job and count * samples == 1
        # Rounding may hide a way in, so the survivors of bfloat16 are attacked in float32 too.
        precisions = (True, False) if model.searches_in_bfloat16 else (False,)
        forms = [
            model.frozen(long_job=long_job, single_image=single_image, bfloat16=b)
            for b in precisions
        ]
        self.queues = [Queue(form, self.capacity, count, samples, chunk_size) for form in forms]
        self.chunk = plan(count, 1, self.capacity).chunk
        self.programs = Programs()
        self.float32_model = model.frozen(long_job=count >= LONG_JOB)

    def logits(self, images: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Classify images for these rows. However few they are, no new program is compiled."""
        shared, arrays = (self.float32_model, self.key), (images, self.ids[rows])
        return map_chunks(
            predict_chunk, shared, arrays, self.capacity, size=self.chunk, programs=self.programs
        )

    def run(
        self,
        attempts: Sequence[AttackMethod],
        eps: np.ndarray,
        rows: np.ndarray,
        best: Best,
        progress: Progress | None = None,
        first_number: int = 0,
    ) -> None:
        """Improve these `rows` of `best` in place. With early exit, only survivors get more tries.

        The attempts are numbered from `first_number`, and each number has its own noise.
        """
        rows, work = rows[eps[rows] > 0], len(attempts) * len(self.ids)
        for index, queue in enumerate(self.queues):
            if index:
                targets, targeted = self.tasks.target[rows], attempts[0].targeted
                rows = rows[~succeeds(self.tasks.head, best.logits[rows], targets, targeted)]
                best.score[rows] = -np.inf
                best.zero_gradient[rows] = best.nonfinite[rows] = False
            part = part_of(progress, index * work, work, len(self.queues) * work)
            self._run_on(queue, attempts, eps, rows, best, part, first_number)

    def _run_on(
        self,
        queue: Queue,
        attempts: Sequence[AttackMethod],
        eps: np.ndarray,
        rows: np.ndarray,
        best: Best,
        progress: Progress,
        first_number: int,
    ) -> None:
        count = len(self.ids)
        for index, attempt in enumerate(attempts):
            method, tasks = attempt.move_settings_into(replace(self.tasks, data={"eps": eps}))
            if not len(rows):
                break
            key, left = jax.random.fold_in(self.key, first_number + index), len(rows)
            steps = int(method.steps)
            expected_steps = min(MAX_STEPS, steps * (len(attempts) - index))
            # The start is measured too, which is one more pass than there are updates.
            for done, record in queue.run(
                method, tasks, key, self.ids, rows, steps + 1, expected_steps
            ):
                self._merge(best, done, record, method)
                left -= len(done)
                progress((index + 1) * count - left, len(attempts) * count)
            rows = rows[best.survives[rows]]
        progress(len(attempts) * count, len(attempts) * count)

    def _merge(self, best: Best, rows: np.ndarray, record: Record, method: AttackMethod) -> None:
        points = np.asarray(record.best)
        if method.quantize:
            points = round_to_8_bit(points)
        logits = self.logits(points, rows)
        is_success = succeeds(self.tasks.head, logits, self.tasks.target[rows], method.targeted)
        merged = take_rows(best, rows).merged(
            record._replace(best=points), logits, is_success & method.early_exit
        )
        for whole, part in zip(best, merged, strict=True):
            whole[rows] = part
