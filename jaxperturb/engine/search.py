"""The second compiled shape: a search that stops each image when it is done, as attacks do."""

from __future__ import annotations

import numpy as np
from jax import Array

from jaxperturb.checks import check_count, check_ids, check_key
from jaxperturb.engine.method import Method, State, strongly_typed
from jaxperturb.engine.queue import STATES_PER_SLOT, Queue
from jaxperturb.engine.settings import MAX_SAMPLES
from jaxperturb.engine.task import make_tasks
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.frozen import LONG_JOB
from jaxperturb.model.inputs import compact_pixels_for
from jaxperturb.pytrees import pytree
from jaxperturb.runtime.chunks import Joined
from jaxperturb.runtime.transfers import as_jax
from jaxperturb.types import Ids, Images, Key, Labels, Progress, PyTree

# How many image-sized arrays a search is taken to hold in its state. APGD holds this many.
_IMAGES_IN_STATE = 6
# How many are held for each image that is in the network, with the queue's own copies.
IMAGE_COPIES = _IMAGES_IN_STATE * STATES_PER_SLOT


@pytree
class SearchMethod(Method):
    """The base of methods that say by themselves when an image is done.

    An image that is done makes room for a waiting one, so it costs no more steps. A subclass
    defines what a `FixedStepMethod` does, and `is_done`. For attacks, use `AttackMethod`.

    Example:
        >>> import numpy as np, optax, jax.numpy as jnp, jaxperturb as jp
        >>> @jp.pytree
        ... class Dim(jp.SearchMethod):
        ...     def start(self, task, key):
        ...         return jnp.ones(())
        ...
        ...     def perturb(self, params, task, noise):
        ...         return params * task.image
        ...
        ...     def sample_loss(self, logits, task):
        ...         return logits[task.target], {}
        ...
        ...     def optimizer(self):
        ...         return optax.sgd(1 / 32)
        ...
        ...     def is_done(self, state):
        ...         return state.params < 0.6
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> Dim().search(model, np.ones((1, 8, 8, 3)), steps=10).tolist()
        [0.5]
    """

    def is_done(self, state: State) -> Array:
        """Whether this image needs no more steps."""
        raise NotImplementedError

    def outcome(self, state: State) -> PyTree:
        """Return what a search gives for an image that is done. By default that of `finish`."""
        return self.finish(state.params, state.task)

    def search(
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
    ) -> PyTree:
        """Step every image until it is done, or has taken `steps` steps.

        Args:
            model: The classifier.
            images: (N, H, W, C) floats in [0, 1] or uint8.
            targets: Class indices or names, one or one for each image. By default the predictions.
            steps: The most updates for one image.
            samples: The noise samples that each step averages over.
            data: A pytree of arrays with one row for each image, seen as `task.data`.
            key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
            ids: (N,) whole numbers below 2**32. By default the images' positions.
            progress: Called with the images that are done, and the images in all.
            chunk_size: The images that run together. By default chosen for the model and device.

        Returns:
            The `outcome` of each image, with a leading axis of N.
        """
        pixels, key = compact_pixels_for(model, images), check_key(key)
        count, ids = len(pixels), check_ids(ids, len(pixels))
        check_count("steps", steps, 1, np.iinfo(np.int32).max)
        check_count("samples", samples, 1, MAX_SAMPLES)
        tasks = make_tasks(model, pixels, targets, key, ids, data, are_labels=self.takes_labels)
        method, tasks = self.move_settings_into(tasks)
        capacity = model.capacity(pixels.shape[1:], IMAGE_COPIES)
        frozen = model.for_search(long_job=count * samples * steps >= LONG_JOB)
        queue = Queue(frozen, capacity, count, samples, chunk_size)
        results, every_row = Joined(count), np.arange(count)
        for rows, outcome in queue.run(strongly_typed(method), tasks, key, ids, every_row, steps):
            results.add(outcome, rows)
            if progress:
                progress(results.filled, count)
        return as_jax(results.arrays)
