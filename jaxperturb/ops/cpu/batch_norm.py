"""BatchNorm in training mode, with a custom VJP that saves only one array of the input's size."""

from functools import partial

import jax
from jax import Array

from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.training import normalize_rows

# What the forward pass saves: the centred rows, their inverse standard deviation, and the gain.
_Saved = tuple[Array, Array, Array]


def batch_norm(x: Array, gain: Array, offset: Array, *, eps: float) -> tuple[Array, Array]:
    """Compute `ops.training.batch_norm`."""
    output, moments = _normalize(eps, x.reshape(-1, x.shape[-1]), gain, offset)
    return output.reshape(x.shape), moments


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(eps: float, rows: Array, gain: Array, offset: Array) -> tuple[Array, Array]:
    results, _ = _forward(eps, rows, gain, offset)
    return results


def _forward(
    eps: float, rows: Array, gain: Array, offset: Array
) -> tuple[tuple[Array, Array], _Saved]:
    output, moments, centred, inverse_std = normalize_rows(rows, gain, offset, eps, materialize)
    return (output, moments), (centred, inverse_std, gain)


def _backward(
    eps: float, saved: _Saved, gradients: tuple[Array, Array]
) -> tuple[Array, Array, Array]:
    """With x̂ the normalised rows, the rows' gradient is (g − mean(g) − x̂·mean(g·x̂))·gain / σ."""
    centred, inverse_std, gain = saved
    gradient = materialize(gradients[0])  # the moments have no gradient
    mean_gradient = materialize(gradient.mean(0, keepdims=True))
    projection = materialize((gradient * centred).mean(0, keepdims=True) * inverse_std)
    unscaled = gradient - mean_gradient - centred * materialize(projection * inverse_std)
    rows_gradient = unscaled * materialize(inverse_std * gain[None])
    gain_gradient = len(gradient) * projection[0]
    offset_gradient = len(gradient) * mean_gradient[0]
    return rows_gradient, gain_gradient, offset_gradient


_normalize.defvjp(_forward, _backward)
