"""The first compiled shape: a fixed number of steps for every image. Masks and patches take it."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from jaxperturb.checks import check_count, check_ids, check_key
from jaxperturb.engine import step_programs
from jaxperturb.engine.method import Method, State, Terms, strongly_typed
from jaxperturb.engine.result import Result, origin
from jaxperturb.engine.settings import MAX_SAMPLES, MAX_STEPS
from jaxperturb.engine.step_programs import MAX_STEPS_IN_CALL, STEPS_IN_BLOCK, Measurement
from jaxperturb.engine.task import Task, make_tasks
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.frozen import LONG_JOB
from jaxperturb.model.inputs import compact_pixels_for
from jaxperturb.ops.backend import is_gpu
from jaxperturb.ops.windows import ceil_div
from jaxperturb.pytrees import pytree
from jaxperturb.runtime.chunks import Joined, map_chunks, take_rows, waves
from jaxperturb.runtime.compilation import Programs
from jaxperturb.runtime.devices import Capacity, check_memory
from jaxperturb.runtime.memory import within_memory
from jaxperturb.runtime.schedule import Schedule, plan
from jaxperturb.runtime.transfers import downloaded
from jaxperturb.types import AnyArray, Ids, Images, Key, Labels, Progress, PyTree

# Calls are kept about this long. That bounds the wait for progress, and for Ctrl-C.
CALL_SECONDS = 3.0
# Until a call has been timed, it makes about this many passes through the network.
FIRST_CALL_PASSES = 4
# About four float32 terms are recorded for each step.
_HISTORY_BYTES = 16


@pytree
class Optimized(Result):
    """The outcome of `optimize`, with one row for each image in every array.

    Attributes:
        params: The final parameters, or what the method's `finish` makes of them.
        targets: (N,) class indices.
        logits: (N, classes) of the untouched images.
        history: (N, steps) for "loss" and each named term, before each step's update.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> history = {"loss": np.array([[2.0, 1.0]])}
        >>> jp.Optimized(np.zeros((1, 3)), np.zeros(1, int), np.zeros((1, 3)), history)
        Optimized(1 image: mean loss from 2 to 1 in 2 steps)
    """

    params: PyTree
    targets: AnyArray
    logits: AnyArray
    history: dict[str, AnyArray]

    def _row_shape(self) -> tuple[int, ...]:
        return self.logits.shape[:-1]

    def _summary(self) -> str:
        losses = np.atleast_2d(self.history["loss"]).mean(0)
        if not len(losses):
            return "no steps"
        return f"mean loss from {losses[0]:.3g} to {losses[-1]:.3g} in {len(losses):,} steps"


@pytree
class FixedStepMethod(Method):
    """The base of methods that take the same number of steps on every image.

    A subclass is a `pytree` of its settings. For one image it defines `start`, `perturb`,
    `sample_loss` and `optimizer`, and perhaps `sample`, `penalty`, `project` and `finish`.

    Example:
        >>> import numpy as np, optax, jax.numpy as jnp, jaxperturb as jp
        >>> @jp.pytree
        ... class ColourCast(jp.FixedStepMethod):
        ...     lr: float = 0.01
        ...
        ...     def start(self, task, key):
        ...         return jnp.zeros((1, 1, 3))
        ...
        ...     def perturb(self, params, task, noise):
        ...         return task.image + params
        ...
        ...     def sample_loss(self, logits, task):
        ...         return logits[task.target], {}
        ...
        ...     def optimizer(self):
        ...         return optax.sgd(self.lr)
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> ColourCast().run(model, np.ones((2, 8, 8, 3)), steps=3)
        Optimized(2 images: mean loss from 8 to 6.72 in 3 steps)
    """

    def image_copies(self, image_shape: tuple[int, ...]) -> int:
        """About how many images' worth of memory a step holds for each image, if that is much."""
        return 0

    def run(
        self,
        model: Classifier,
        images: Images,
        targets: Labels | None = None,
        *,
        steps: int,
        samples: int = 1,
        data: PyTree = None,
        key: Key = 0,
        ids: Ids | None = None,
        progress: Progress | None = None,
        chunk_size: int | None = None,
    ) -> Optimized:
        """Run the method on every image.

        Args:
            model: The classifier.
            images: (N, H, W, C) floats in [0, 1] or uint8.
            targets: Class indices or names, one or one for each image. By default the predictions.
            steps: The number of updates.
            samples: The noise samples that each step averages over.
            data: A pytree of arrays with one row for each image, seen as `task.data`.
            key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
            ids: (N,) whole numbers below 2**32. By default the images' positions.
            progress: Called with the steps that are done and the steps in all, over all images.
            chunk_size: The images that run together. By default chosen for the model and device.

        Returns:
            What `finish` gives for each image, and the history of its loss.
        """
        pixels, key = compact_pixels_for(model, images), check_key(key)
        ids = check_ids(ids, len(pixels))
        method, tasks = self.tasks_for(model, pixels, targets, key, ids, data)
        result = method.run_tasks(model, tasks, steps, samples, key, ids, progress, chunk_size)
        return result.as_jax()

    def tasks_for(
        self,
        model: Classifier,
        pixels: np.ndarray,
        targets: Labels | None,
        key: Array,
        ids: np.ndarray,
        data: PyTree = None,
    ) -> tuple[FixedStepMethod, Task]:
        """Return the method as the programs take it, and the tasks with their probes' logits."""
        tasks = make_tasks(model, pixels, targets, key, ids, data, are_labels=self.takes_labels)
        method, tasks = self.move_settings_into(tasks)
        method = strongly_typed(method)
        if not method.has_probes(tasks.head):
            return method, tasks
        capacity = model.capacity(pixels.shape[1:], self.image_copies(pixels.shape[1:]))
        probes = map_chunks(step_programs.probes, (model, method), tasks, capacity)
        # Each probe goes through the program that the images took, so no other is compiled.
        logits: PyTree = [model(batch, key=key, ids=ids) for batch in probes.swapaxes(0, 1)]
        return method, replace(tasks, probe_logits=np.stack(logits, 1))  # type: ignore[arg-type]

    def run_tasks(
        self,
        model: Classifier,
        tasks: Task,
        steps: int,
        samples: int,
        key: Array,
        ids: np.ndarray,
        progress: Progress | None,
        chunk_size: int | None,
    ) -> Optimized:
        """Run on what `tasks_for` has returned. The result holds NumPy arrays."""
        steps = check_count("steps", steps, 0, MAX_STEPS)
        samples = check_count("samples", samples, 1, MAX_SAMPLES)
        if chunk_size is not None:
            check_count("chunk_size", chunk_size, 1, MAX_SAMPLES)
        count = len(ids)
        history_bytes = _HISTORY_BYTES * steps * count
        check_memory(f"A history of {steps:,} steps for {count:,} images", history_bytes)
        results = Joined(count)

        def remaining_chunks(capacity: Capacity) -> Iterator[PyTree]:
            schedule = plan(count, samples, capacity, chunk_size)
            frozen = model.for_search(
                long_job=count * samples * steps >= LONG_JOB,
                single_image=schedule.chunk * schedule.group == 1,
            )
            programs = Programs(capacity)
            for chunks, images in waves((tasks, ids), results.filled, schedule):
                wave = _Wave(programs, frozen, self, key, schedule, chunks)
                for steps_taken in wave.advance(steps):
                    if progress:
                        progress(results.filled * steps + images * steps_taken, count * steps)
                yield from wave.results(images)

        shape = tasks.image.shape[1:]
        estimate = model.capacity(shape, self.image_copies(shape))
        for chunk in within_memory(estimate, remaining_chunks, chunk_size):
            results.add(chunk)
        params, history = results.arrays
        return Optimized(params, tasks.target, tasks.logits, history, **origin(model, tasks.image))


class _Wave:
    """The chunks that run side by side, in step with each other. Each stays on its own device."""

    def __init__(
        self,
        programs: Programs,
        model: Classifier,
        method: Method,
        key: Array,
        schedule: Schedule,
        chunks: Sequence[tuple[Task, np.ndarray]],
    ) -> None:
        self.programs = programs
        self.method = method
        self.shared = model, method, key
        self.schedule = schedule
        self.ids = [ids for _, ids in chunks]
        self.states: list[State] = list(programs.in_turn(step_programs.begin, self.shared, chunks))
        self.histories: list[list[dict[str, np.ndarray]]] = [[] for _ in chunks]

    def _loop_lengths(
        self, steps: int, ranges: Sequence[tuple[int, int]]
    ) -> tuple[int | None, int]:
        """The `groups` and the `block` of `advance`. A GPU gets loops of fixed lengths."""
        if not is_gpu(self.schedule.capacity.device):
            return None, 1
        _, samples_per_lane = ranges[0]
        # The last block runs to its end, which a short run cannot afford.
        wasted_steps = -steps % STEPS_IN_BLOCK
        has_blocks = len(ranges) == 1 and wasted_steps <= steps / STEPS_IN_BLOCK
        return ceil_div(samples_per_lane, self.schedule.group), STEPS_IN_BLOCK if has_blocks else 1

    def advance(self, steps: int) -> Iterator[int]:
        """Take all the steps. After each round of calls, yield how many have been taken."""
        _, group, samples, _ = self.schedule
        ranges = self.schedule.sample_ranges(len(self.states))
        groups, block = self._loop_lengths(steps, ranges)
        # Lanes that work on one image must meet after every step.
        longest = MAX_STEPS_IN_CALL if len(ranges) == 1 else 1
        step, wanted = 0, FIRST_CALL_PASSES * group // samples
        while True:
            length = min(block * max(wanted // block, 1), longest, steps - step)
            parts = [
                (states, ids, np.array([step, length, first, end, samples], np.int32))
                for states, ids in zip(self.states, self.ids, strict=True)
                for first, end in ranges
            ]
            calls = self.programs.side_by_side(
                step_programs.advance, self.shared, parts, group=group, groups=groups, block=block
            )
            started = time.perf_counter()  # after the compilation
            outputs = list(calls)
            for chunk in range(len(self.states)):
                first = chunk * len(ranges)
                self._record(chunk, outputs[first : first + len(ranges)], length)
            elapsed = time.perf_counter() - started
            step += length
            yield step
            if step == steps:
                return
            wanted = int(length * CALL_SECONDS / elapsed)

    def _record(
        self, chunk: int, outputs: Sequence[tuple[State, Terms, Measurement]], length: int
    ) -> None:
        """Keep one chunk's new state and history, from the output of each of its lanes."""
        if len(outputs) > 1 and length:
            # Each lane saw only some of the samples, so the update is made from all the lanes.
            states, parts = self.states[chunk], [measured for _, _, measured in outputs]
            if self.schedule.capacity.devices:
                home = self.schedule.capacity.device_for(chunk)
                states, parts = jax.device_put((states, parts), home)
            self.states[chunk], terms = step_programs.update(self.method, states, parts)
            rows = {name: np.asarray(term)[None] for name, term in terms.items()}
        else:
            self.states[chunk], history, _ = outputs[0]
            rows = {name: np.array(np.asarray(term)[:length]) for name, term in history.items()}
        self.histories[chunk].append(rows)

    def results(self, images: int) -> Iterator[tuple[PyTree, dict[str, AnyArray]]]:
        """For each chunk, what `finish` gives and the (images, steps) history, without padding."""
        parts = [(states,) for states in self.states]
        finished = self.programs.in_turn(step_programs.finish, (self.method,), parts)
        on_host = downloaded(finished, images, self.schedule.capacity)
        for outcome, calls in zip(on_host, self.histories, strict=True):
            history = jax.tree.map(lambda *rows: np.concatenate(rows).swapaxes(0, 1), *calls)
            yield outcome, take_rows(history, slice(len(jax.tree.leaves(outcome)[0])))
