"""A task is one image with its target: what stays fixed while a method works on it."""

from __future__ import annotations

from dataclasses import field

import jax
import numpy as np
from jax import Array

from jaxperturb.checks import check_ids, check_key, to_numpy
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.heads import Head
from jaxperturb.model.prediction import predict
from jaxperturb.ops.noise import sample_keys
from jaxperturb.pytrees import pytree, static
from jaxperturb.types import Ids, Key, Labels, PyTree


@pytree
class Task:
    """What stays fixed while a method works on one image.

    The loops hold a batch of tasks as one Task whose arrays have a leading axis of images.

    Attributes:
        image: (H, W, C) pixels.
        target: The index of the class or output. For an attack, the label to leave or to reach.
        logits: (classes,) the model's logits on `image`.
        data: The caller's own arrays for this image, or what the method has prepared.
        settings: The `settings` that were given to `optimize`.
        image_settings: This image's values of the settings that differ from image to image.
        probe_logits: (P, classes) the model's logits on the method's `probes`, if it has any.
        head: What the logits mean.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> task = jp.PGD().init(model, np.ones((8, 8, 3), np.float32), 2).task
        >>> task.image.shape, int(task.target)
        ((8, 8, 3), 2)
    """

    image: Array
    target: Array
    logits: Array
    data: PyTree = None
    settings: PyTree = None
    image_settings: dict[str, Array] = field(default_factory=dict)
    probe_logits: Array | None = None
    head: Head = static(default=Head())


def image_keys(key: Key, ids: Ids) -> Array:
    """Make a random key for each image, so that its noise does not depend on its batch mates.

    Args:
        key: A seed or a JAX key, as a method gets it.
        ids: (N,) the images' ids, as a method gets them.

    Returns:
        (N,) JAX keys, to use under `vmap`.

    Example:
        >>> import jaxperturb as jp
        >>> bool(jp.image_keys(0, [5, 7])[1] == jp.image_keys(0, [7])[0])
        True
    """
    return sample_keys(check_key(key), jax.device_put(check_ids(ids, len(ids))))


def make_tasks(
    model: Classifier,
    pixels: np.ndarray,
    targets: Labels | None,
    key: Array,
    ids: np.ndarray,
    data: PyTree = None,
    *,
    are_labels: bool = False,
) -> Task:
    """Classify a batch, and return its tasks as NumPy arrays.

    `targets` default to what the model predicts. They are indices of outputs, unless `are_labels`.
    """
    head = model.head(pixels.shape[1:])
    logits = head.check_logits(predict(model, pixels, key, ids, large_chunks=False))
    if targets is None:
        targets = head.predict(logits) if are_labels else head.top(logits)
    elif are_labels:
        targets = model.check_labels("targets", targets, pixels.shape)
    else:
        targets = model.check_targets("targets", targets, pixels.shape)
    data = jax.tree.map(to_numpy, data)
    for leaf in jax.tree.leaves(data):
        if leaf.shape[:1] != (len(pixels),):
            raise ValueError(f"data has shape {leaf.shape}, but there are {len(pixels)} images.")
    arrays: PyTree = {"image": pixels, "target": targets, "logits": logits}
    return Task(**arrays, data=data, head=head)
