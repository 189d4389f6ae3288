"""Running a series of attempts on a batch, and keeping each image's best point."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

from jaxperturb.attack.best import Best, Record
from jaxperturb.attack.judge import Judge
from jaxperturb.attack.result import succeeds
from jaxperturb.engine.queue import Queue
from jaxperturb.engine.search import IMAGE_COPIES
from jaxperturb.engine.settings import MAX_STEPS
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.frozen import LONG_JOB
from jaxperturb.model.precision import Precision, resolve_precision
from jaxperturb.runtime.chunks import map_chunks, part_of
from jaxperturb.runtime.devices import Capacity, device_of
from jaxperturb.runtime.schedule import plan
from jaxperturb.types import Progress, PyTree

if TYPE_CHECKING:
    from jaxperturb.attack.method import AttackMethod

# Most attacks end early, so one needs room for this many passes to count as a long job.
_LONG_ATTACK = 128
# A margin needs only the logits, so one size of chunk serves every model.
MARGIN_CHUNK = 1024


@jax.jit
def _margins(tasks: Task, chunk: tuple[Array, Array]) -> Array:
    return -jax.vmap(tasks.head.label_margin)(*chunk)


class _JudgedQueue(Queue):
    """Classifies each best point in full float32, before it leaves its device."""

    judge: Judge

    def _plan(self, capacity: Capacity) -> None:
        super()._plan(capacity)
        # The images were classified in chunks of this size, so no other program is compiled.
        self.outcome_chunk = plan(self.count, 1, capacity).chunk

    def judged(self, outcomes: list[Record], rows: list[np.ndarray]) -> Iterable[PyTree]:
        parts = [(self.judge.chunk(o.best, r),) for o, r in zip(outcomes, rows, strict=True)]
        verdicts = self.programs.side_by_side(self.judge.function, (self.judge.shared,), parts)
        return zip(outcomes, map(self.judge.logits_of, verdicts), strict=True)


def _rising_precisions(model: Classifier) -> list[Precision]:
    """The model's own search precision, and then each finer one that the device has."""
    first, device = model.search_precision, device_of(model.weights)
    if first == "bfloat16":
        return [first, *dict.fromkeys([resolve_precision(None, device), "float32"])]
    return [first, "float32"] if first == "tf32" else [first]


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
        self.chunk = plan(count, 1, self.capacity).chunk
        self.judge = Judge(model, key, ids, tasks.target)
        self.queues: dict[Precision, Queue] = {}
        for precision in _rising_precisions(model):
            form = model.with_precision(precision).for_search(
                long_job=long_job, single_image=single_image
            )
            queue = _JudgedQueue(form, self.capacity, count, samples, chunk_size)
            queue.judge = self.judge
            self.queues[precision] = queue

    @cached_property
    def first_margins(self) -> np.ndarray:
        """For each untouched image, an untargeted attack's margin. It is negative."""
        arrays = self.tasks.logits, self.tasks.target
        shared = replace(self.tasks, image=None, logits=None, target=None)  # type: ignore[arg-type]
        return map_chunks(_margins, shared, arrays, self.capacity, size=MARGIN_CHUNK)

    def logits(self, images: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Classify images for these rows. However few they are, no new program is compiled."""
        return self.judge.logits(images, rows, self.capacity, self.chunk)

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

        Rounding may hide a way in. So all survivors of bfloat16 are attacked again in a finer
        precision, and those of TF32 if it claimed a success or had no gradient.
        """
        rows, work = rows[eps[rows] > 0], len(attempts) * len(self.ids)
        # The few images that come after TF32 do not count toward the progress.
        stages = len(self.queues) - ("tf32" in self.queues)
        zero_gradient, nonfinite = best.zero_gradient.copy(), best.nonfinite.copy()
        for index, (precision, queue) in enumerate(self.queues.items()):
            if index:  # what the coarser precision has found is forgotten
                best.score[rows] = -np.inf
                best.zero_gradient[rows] = zero_gradient[rows]
                best.nonfinite[rows] = nonfinite[rows]
            part = part_of(progress if index < stages else None, index * work, work, stages * work)
            was_claimed = self._run_on(queue, attempts, eps, rows, best, part, first_number)
            targets, targeted = self.tasks.target[rows], attempts[0].targeted
            if precision != "float32":
                rows = rows[~succeeds(self.tasks.head, best.logits[rows], targets, targeted)]
            if precision == "tf32":
                rows = rows[(was_claimed | best.zero_gradient | best.nonfinite)[rows]]

    def _run_on(
        self,
        queue: Queue,
        attempts: Sequence[AttackMethod],
        eps: np.ndarray,
        rows: np.ndarray,
        best: Best,
        progress: Progress,
        first_number: int,
    ) -> np.ndarray:
        """Run the attempts in one precision. Return for each image whether one claimed success."""
        count, head = len(self.ids), self.tasks.head
        was_claimed = np.zeros(count, bool)
        for index, attempt in enumerate(attempts):
            method, tasks = attempt.move_settings_into(replace(self.tasks, data={"eps": eps}))
            if not len(rows):
                break
            key, left = jax.random.fold_in(self.key, first_number + index), len(rows)
            expected_steps = min(MAX_STEPS, int(method.steps) * (len(attempts) - index))
            for done, (record, logits) in queue.run(
                method, tasks, key, self.ids, rows, method.most_passes, expected_steps
            ):
                is_success = succeeds(head, logits, self.tasks.target[done], method.targeted)
                best.merge(done, record, logits, is_success & method.early_exit)
                was_claimed[done] |= record.claims_success
                left -= len(done)
                progress((index + 1) * count - left, len(attempts) * count)
            rows = rows[best.survives[rows]]
        progress(len(attempts) * count, len(attempts) * count)
        return was_claimed
