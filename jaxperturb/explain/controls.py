"""What a method has to beat: maps that ignore the model, and its own maps for random weights.

The check against random weights is from Adebayo, Gilmer, Muelly, Goodfellow, Hardt and Kim
(NeurIPS 2018).
"""

from collections.abc import Sequence

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from jaxperturb.model.classifier import Classifier
from jaxperturb.types import AnyArray, PyTree

# Noise in single pixels would destroy any class, so a random map is as coarse as Grad-CAM's.
_RANDOM_CELLS = 7
# Maps are compared at no more than this side, so that a shift by a pixel hides no likeness.
_COMPARED_SIDE = 56


def _generator(key: jax.Array, *more: int) -> np.random.Generator:
    return np.random.default_rng([*np.asarray(jax.random.key_data(key)).tolist(), *more])


def random_maps(size: Sequence[int], key: jax.Array, ids: np.ndarray) -> np.ndarray:
    """Smooth noise of this (H, W), for each id."""
    cells = (_generator(key, id_).random((_RANDOM_CELLS,) * 2, np.float32) for id_ in ids.tolist())
    return np.stack(
        [cv2.resize(c, (size[1], size[0]), interpolation=cv2.INTER_CUBIC) for c in cells]
    )


def centre_maps(size: Sequence[int], count: int) -> np.ndarray:
    """The same Gaussian in the centre of every image."""
    rows, columns = (np.linspace(-1, 1, side, dtype=np.float32) for side in size)
    return np.broadcast_to(np.exp(-2 * (rows[:, None] ** 2 + columns**2)), (count, *size))


def with_random_weights(model: Classifier, key: jax.Array) -> Classifier | None:
    """Shuffle each unit's weights. Return None if the model has none that can be reached.

    That destroys what was learnt. It keeps each unit's scale, which normalisation layers rely on.
    """
    generator = _generator(key)

    def is_matrix(leaf: PyTree) -> bool:
        return np.ndim(leaf) > 1 and jnp.issubdtype(leaf.dtype, jnp.floating)

    def shuffled(leaf: PyTree) -> PyTree:
        if not is_matrix(leaf):
            return leaf
        by_unit = np.asarray(leaf).reshape(-1, leaf.shape[-1])
        mixed = generator.permuted(by_unit, axis=0).reshape(leaf.shape)
        return jax.device_put(mixed, getattr(leaf, "sharding", None))

    has_weights = any(map(is_matrix, jax.tree.leaves(model)))
    return jax.tree.map(shuffled, model) if has_weights else None


def rank_correlation(first: AnyArray, second: AnyArray) -> float:
    """Spearman's correlation of two (H, W) maps. A flat map is like no other, and gives 0."""
    from scipy.stats import rankdata  # which takes half a second to import

    size = [min(side, _COMPARED_SIDE) for side in first.shape[::-1]]
    small = [cv2.resize(np.asarray(m), size, interpolation=cv2.INTER_AREA) for m in (first, second)]
    if not all(map(np.ptp, small)):
        return 0.0
    return float(np.corrcoef([rankdata(m) for m in small])[0, 1])
