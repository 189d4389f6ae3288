"""The host side of the loop: checks, chunks, threads and progress."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxperturb.checks import check_count, check_ids, check_images, check_key, check_logits
from jaxperturb.engine import programs
from jaxperturb.engine.method import Method, State, Task, Terms
from jaxperturb.engine.programs import BLOCK, Span
from jaxperturb.model.classes import check_classes
from jaxperturb.model.classifier import LONG_JOB, Classifier
from jaxperturb.pytrees import pytree
from jaxperturb.runtime.chunks import join_chunks, map_chunks, take_chunk
from jaxperturb.runtime.compilation import Programs
from jaxperturb.runtime.devices import check_memory
from jaxperturb.runtime.schedule import Schedule, plan
from jaxperturb.types import Progress

MAX_STEPS = 1_000_000
MAX_SAMPLES = 65_536
# Calls are kept about this long: it bounds the wait for progress, and for Ctrl-C.
CALL_SECONDS = 3.0
# Until a call has been timed, it makes about this many trips through the network.
FIRST_CALL_PASSES = 4


@pytree
class Optimized:
    """The outcome of a run, with one row for each image in every array.

    Attributes:
        params: The final parameters, or what the method makes of them.
        targets: (N,) class indices.
        logits: (N, classes) of the untouched images.
        history: (N, steps) for "loss" and each named term, before each step's update.
    """

    params: Any
    targets: Array
    logits: Array
    history: dict[str, Array]


def make_tasks(
    model: Classifier,
    pixels: np.ndarray,
    targets: Any,
    key: Array,
    ids: np.ndarray,
    data: Any = None,
    *,
    are_labels: bool = False,
) -> Task:
    """A batch of tasks on the host. `targets` default to what the model predicts."""
    head = model.head(pixels.shape[1:])
    logits = check_logits(model(pixels, key=key, ids=ids), head)
    if targets is None:
        targets = head.predict(logits) if are_labels else head.top(logits)
    elif are_labels:
        targets = model.check_labels("targets", targets, pixels.shape)
    else:
        targets = check_classes("targets", targets, len(logits), logits.shape[1], model.class_names)
    data = jax.tree.map(np.asarray, data)
    for leaf in jax.tree.leaves(data):
        if leaf.shape[:1] != (len(pixels),):
            raise ValueError(f"data has shape {leaf.shape}, but there are {len(pixels)} images.")
    fields: tuple[Any, ...] = pixels, targets, logits, data
    return replace(Task(*fields), head=head)


def _with_probes(
    model: Classifier, method: Method, tasks: Task, key: Array, ids: np.ndarray
) -> Task:
    """Each probe goes through the program that the images took, so no other is compiled."""
    capacity = model.capacity(tasks.image.shape[1:])
    probes = map_chunks(programs.probes, (model, method), tasks, capacity)
    logits: Any = np.stack([model(own, key=key, ids=ids) for own in probes.swapaxes(0, 1)], 1)
    return replace(tasks, probed=logits)


def run(
    model: Classifier,
    method: Method,
    images: Any,
    targets: Any = None,
    *,
    steps: int,
    samples: int = 1,
    key: Array | int = 0,
    ids: Any = None,
    data: Any = None,
    progress: Progress | None = None,
    chunk_size: int | None = None,
) -> Optimized:
    """Run a `Method` on every image. `optimize` documents the arguments."""
    steps = check_count("steps", steps, 0, MAX_STEPS)
    samples = check_count("samples", samples, 1, MAX_SAMPLES)
    if chunk_size is not None:
        check_count("chunk_size", chunk_size, 1, MAX_SAMPLES)
    pixels = check_images(images, model.input_shape)
    count, key, ids = len(pixels), check_key(key), check_ids(ids, len(pixels))
    tasks = make_tasks(model, pixels, targets, key, ids, data, are_labels=method.takes_labels)
    method, tasks = method.hand_over(tasks)

    schedule = plan(count, samples, model.capacity(pixels.shape[1:]), chunk_size)
    check_memory(f"A history of {steps:,} steps for {count:,} images", 16 * steps * count)
    alone = schedule.chunk * schedule.group == 1
    long_job = count * samples * steps >= LONG_JOB
    frozen = model.frozen(long_job=long_job, alone=alone, bfloat16=model.searches_in_bfloat16)
    method = strongly_typed(method)
    if method.has_probes(tasks.head):
        tasks = _with_probes(model, method, tasks, key, ids)
    chunks, done, compiled = [], 0, Programs()
    for starts in schedule.waves(count):
        rows = [take_chunk((tasks, ids), start, schedule.chunk) for start in starts]
        wave = _Wave(compiled, frozen, method, key, schedule, rows)
        real = min(count, starts[-1] + schedule.chunk) - starts[0]
        for taken in wave.advance(steps):
            done += taken * real
            if progress:
                progress(done, count * steps)
        chunks += wave.results()
    params, history = join_chunks(chunks, count)
    return jax.device_put(Optimized(params, tasks.target, tasks.logits, history))


def strongly_typed(settings: Any) -> Any:
    """1, 1.0 and np.float64(1) are three types to `jit`, and each would compile anew."""

    def typed(value: Any) -> Any:
        is_number = isinstance(value, int | float | np.floating) and not isinstance(value, bool)
        return np.float32(value) if is_number else value

    return jax.tree.map(typed, settings)


class _Wave:
    """The chunks that run side by side, in step with each other."""

    def __init__(
        self,
        compiled: Programs,
        model: Classifier,
        method: Method,
        key: Array,
        schedule: Schedule,
        chunks: Sequence[tuple[Task, np.ndarray]],
    ) -> None:
        self.model, self.method, self.key, self.schedule = model, method, key, schedule
        self.ids = [ids for _, ids in chunks]
        self.compiled = compiled
        self.states = [
            compiled(programs.begin, model, method, tasks, key, ids) for tasks, ids in chunks
        ]
        self.histories: list[list[dict[str, np.ndarray]]] = [[] for _ in chunks]

    def advance(self, steps: int) -> Iterator[int]:
        """Take all the steps, yielding how many each round of calls took."""
        _, group, samples, capacity = self.schedule
        shares, shared = self.schedule.shares(len(self.states)), (self.model, self.method, self.key)
        longest = BLOCK if len(shares) == 1 else 1  # lanes that share an image meet every step
        step, wanted = 0, FIRST_CALL_PASSES * group // samples
        while True:
            length = min(max(wanted, 1), longest, steps - step)
            spans = [np.array(Span(step, length, *share, samples), np.int32) for share in shares]
            chunks = zip(self.states, self.ids, strict=True)
            parts = [(*chunk, span) for chunk in chunks for span in spans]
            calls = self.compiled.side_by_side(
                capacity, programs.advance, shared, parts, group=group
            )
            started = time.perf_counter()  # after the compilation
            outputs = list(calls)
            for chunk in range(len(self.states)):
                self._record(chunk, outputs[chunk * len(spans) : (chunk + 1) * len(spans)], length)
            elapsed, step = time.perf_counter() - started, step + length
            yield length
            if step == steps:
                return
            wanted = int(length * CALL_SECONDS / elapsed)

    def _record(self, chunk: int, outputs: Sequence[tuple[State, Terms, Any]], length: int) -> None:
        if len(outputs) > 1 and length:
            # Each lane saw only its share of the samples, so the update is made from all of them.
            parts = [measured for _, _, measured in outputs]
            self.states[chunk], terms = programs.update(self.method, self.states[chunk], parts)
            rows = {name: np.asarray(term)[None] for name, term in terms.items()}
        else:
            self.states[chunk], block, _ = outputs[0]
            rows = {name: np.array(np.asarray(term)[:length]) for name, term in block.items()}
        self.histories[chunk].append(rows)

    def results(self) -> list[tuple[Any, Terms]]:
        return [
            (
                jax.device_get(self.compiled(programs.finish, self.method, state)),
                jax.tree.map(lambda *rows: np.concatenate(rows).swapaxes(0, 1), *history),
            )
            for state, history in zip(self.states, self.histories, strict=True)
        ]
