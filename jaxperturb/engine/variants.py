"""The third compiled shape: a sum over variants of an image. Scores and attributions take it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.checks import check_count, check_ids, check_key
from jaxperturb.engine.method import strongly_typed
from jaxperturb.engine.settings import MAX_SAMPLES, MAX_STEPS
from jaxperturb.engine.task import Task, make_tasks
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.frozen import LONG_JOB
from jaxperturb.model.inputs import compact_pixels_for
from jaxperturb.model.prediction import without_gradients
from jaxperturb.ops.noise import sample_keys
from jaxperturb.ops.windows import ceil_div
from jaxperturb.pytrees import pytree
from jaxperturb.runtime.chunks import Joined, waves
from jaxperturb.runtime.compilation import Programs
from jaxperturb.runtime.devices import Capacity
from jaxperturb.runtime.memory import within_memory
from jaxperturb.runtime.schedule import Schedule, plan
from jaxperturb.runtime.transfers import as_jax, downloaded
from jaxperturb.types import Classes, Ids, Images, Key, Progress, PyTree

# An image's key is folded with this for its variants, so that they share no noise with the model.
_VARIANTS = 2**31


class Variant(NamedTuple):
    """One variant of an image, after the model has seen it.

    Attributes:
        number: Which variant it is, from 0.
        key: The key that it was made with.
        image: Its (H, W, C) pixels.
        logits: (classes,) the model's logits on it.
        gradient: (H, W, C) of the target's logit at it, or None unless the method needs that.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> @jp.pytree
        ... class Gradient(jp.VariantMethod):
        ...     needs_gradient = True
        ...
        ...     def variant(self, task, number, key):
        ...         return task.image
        ...
        ...     def contribution(self, task, variant):
        ...         return variant.gradient
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(1, 2, 3))
        >>> Gradient().sum(model, np.ones((1, 1, 2, 3)), targets=2, variants=1)[0, 0, 0].tolist()
        [0.0, 0.0, 4.0]
    """

    number: Array
    key: Array
    image: Array
    logits: Array
    gradient: Array | None


@pytree
class VariantMethod:
    """The base of methods that add up what the model says of many variants of each image.

    A subclass is a `pytree` of its settings. For one image it defines `variant` and
    `contribution`. Memory does not grow with the number of variants. A stochastic model has the
    same noise on all variants of an image, so that their differences are the variants' own.

    Attributes:
        needs_gradient: Whether `contribution` gets the gradient of the target's logit.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> @jp.pytree
        ... class Dimmed(jp.VariantMethod):
        ...     def variant(self, task, number, key):
        ...         return task.image * number / 4
        ...
        ...     def contribution(self, task, variant):
        ...         return variant.logits[task.target]
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> Dimmed().sum(model, np.ones((1, 8, 8, 3)), variants=4).tolist()
        [12.0]
    """

    needs_gradient: ClassVar[bool] = False

    def prepare(self, model: Classifier, task: Task) -> Task:
        """Add to `task.data` what is computed once for an image."""
        return task

    def variant(self, task: Task, number: Array, key: Array) -> Array:
        """Return the (H, W, C) image that the model sees as this variant."""
        raise NotImplementedError

    def contribution(self, task: Task, variant: Variant) -> PyTree:
        """Return the arrays that this variant adds to the sum."""
        raise NotImplementedError

    def finish(self, total: PyTree, task: Task) -> PyTree:
        """Return what a run gives for the image. By default that is the sum."""
        return total

    def sum(
        self,
        model: Classifier,
        images: Images,
        targets: Classes | None = None,
        *,
        variants: int,
        data: PyTree = None,
        key: Key = 0,
        ids: Ids | None = None,
        progress: Progress | None = None,
        chunk_size: int | None = None,
    ) -> PyTree:
        """Sum the contributions of each image's variants.

        Args:
            model: The classifier.
            images: (N, H, W, C) floats in [0, 1] or uint8.
            targets: Class indices or names, one or one for each image. By default the predictions.
            variants: The number of variants of each image.
            data: A pytree of arrays with one row for each image, seen as `task.data`.
            key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
            ids: (N,) whole numbers below 2**32. By default the images' positions.
            progress: Called with the images that are done, and the images in all.
            chunk_size: The images that run together. By default chosen for the model and device.

        Returns:
            What `finish` gives for each image, with a leading axis of N.
        """
        pixels, key = compact_pixels_for(model, images), check_key(key)
        count, ids = len(pixels), check_ids(ids, len(pixels))
        variants = check_count("variants", variants, 1, MAX_STEPS)
        if chunk_size is not None:
            check_count("chunk_size", chunk_size, 1, MAX_SAMPLES)
        tasks = make_tasks(model, pixels, targets, key, ids, data)
        form = model.frozen(long_job=count * variants >= LONG_JOB)
        estimate = model.capacity(pixels.shape[1:])
        if not self.needs_gradient:
            estimate = without_gradients(estimate, form)
        shared = form, strongly_typed(self)
        results = Joined(count)

        def remaining_chunks(capacity: Capacity) -> Iterator[PyTree]:
            schedule, programs = plan(count, variants, capacity, chunk_size), Programs(capacity)
            for chunks, rows in waves((tasks, ids), results.filled, schedule):
                finished = _run_wave(programs, schedule, shared, key, chunks)
                yield from downloaded(finished, rows, capacity)

        for chunk in within_memory(estimate, remaining_chunks, chunk_size):
            results.add(chunk)
            if progress:
                progress(results.filled, count)
        return as_jax(results.arrays)


def _run_wave(
    programs: Programs,
    schedule: Schedule,
    shared: tuple[Classifier, VariantMethod],
    key: Array,
    chunks: list[tuple[Task, np.ndarray]],
) -> Iterator[PyTree]:
    """Sum and finish the chunks that run side by side."""
    # Lanes that no chunk needs take a part of the variants.
    ranges = np.array(schedule.sample_ranges(len(chunks)), np.int32)
    parts = [(*chunk, bounds) for chunk in chunks for bounds in ranges]
    sums = programs.side_by_side(_sum_chunk, (*shared, key), parts, group=schedule.group)

    def next_total() -> PyTree:
        if len(ranges) == 1:
            return next(sums)
        partial_sums = jax.device_get([next(sums) for _ in ranges])
        return jax.tree.map(lambda *values: np.sum(values, 0), *partial_sums)

    return programs.in_turn(_finish_chunk, shared, [(next_total(), tasks) for tasks, _ in chunks])


@partial(jax.jit, static_argnames="group")
def _sum_chunk(
    model: Classifier,
    method: VariantMethod,
    key: Array,
    tasks: Task,
    ids: Array,
    bounds: Array,
    *,
    group: int,
) -> PyTree:
    """Sum the variants from `bounds[0]` up to `bounds[1]`, `group` of each image at a time."""
    first, end = bounds
    tasks = jax.vmap(partial(method.prepare, model))(tasks)
    image_keys = sample_keys(key, ids)

    def evidence(images: Array) -> tuple[Array, Array]:
        logits = model.apply(images, jnp.tile(image_keys, group))
        of_targets = jax.vmap(jax.vmap(tasks.head.evidence), (0, None))(logits, tasks.target)
        return of_targets.sum(), logits

    def sum_group(index: Array | int) -> PyTree:
        # Arrays here lead with (group, images). The last group repeats the last variant.
        wanted = first + index * group + jnp.arange(group, dtype=jnp.int32)
        numbers = jnp.broadcast_to(jnp.minimum(wanted, end - 1)[:, None], (group, len(ids)))
        keys = jax.vmap(jax.vmap(_variant_key), (None, 0))(image_keys, numbers)
        images = jax.vmap(jax.vmap(method.variant), (None, 0, 0))(tasks, numbers, keys)
        if method.needs_gradient:
            gradients, logits = jax.grad(evidence, has_aux=True)(images)
        else:
            gradients, logits = None, evidence(images)[1]
        seen = Variant(numbers, keys, images, logits, gradients)
        terms = jax.vmap(jax.vmap(method.contribution), (None, 0))(tasks, seen)
        return jax.tree.map(lambda term: _sum_where(wanted < end, term), terms)

    def add_group(index: Array, total: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, total, sum_group(index))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sum_group, 0))
    return lax.fori_loop(0, ceil_div(end - first, group), add_group, zeros)


def _variant_key(image_key: Array, number: Array) -> Array:
    return jax.random.fold_in(jax.random.fold_in(image_key, _VARIANTS), number)


def _sum_where(counts: Array, terms: Array) -> Array:
    return jax.vmap(lambda is_counted, term: jnp.where(is_counted, term, 0))(counts, terms).sum(0)


@jax.jit
def _finish_chunk(model: Classifier, method: VariantMethod, total: PyTree, tasks: Task) -> PyTree:
    return jax.vmap(method.finish)(total, jax.vmap(partial(method.prepare, model))(tasks))
