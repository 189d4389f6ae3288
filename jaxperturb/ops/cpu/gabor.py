"""The Gabor layer as two matrix products. See `ops.gabor.plain_layer` for the arguments."""

from math import prod

import jax
from jax import Array, lax

from jaxperturb.ops.cpu import planar
from jaxperturb.ops.cpu.activations import gate
from jaxperturb.ops.windows import Window

# The filter responses of one micro-batch stay in the caches if there are at most this many.
_MAX_RESPONSES = 2**20
# Fewer images do not fill a vector register. One image alone is then faster, as its rows do.
_MIN_MICRO_BATCH = 8


def planar_layer(x: Array, bank: Array, mixing: Array, bias: Array | None, window: Window) -> Array:
    """Compute the layer in the planar layout, from (C, H, W, N) to (K, h, w, N)."""
    channels = len(x)
    filters = len(bank)
    taps = planar.unfold_in_two_steps(window, x)
    responses = planar.matmul(bank.reshape(filters, -1), taps.reshape(bank[0].size, -1))
    responses = gate(jax.nn.relu, planar.add_bias(responses, bias))
    # The responses are ordered by filter and then by channel, and `mixing` the other way round.
    matrix = mixing.reshape(channels, filters, -1).T.reshape(-1, filters * channels)
    return planar.matmul(matrix, responses.reshape(-1, *taps.shape[1:]))


def grouped_layer(
    x: Array, bank: Array, mixing: Array, bias: Array | None, window: Window
) -> Array:
    """Compute the layer on (N, H, W, C), in micro-batches whose responses fit the caches.

    The backward pass computes the responses again, so they are never stored for the whole batch.
    """
    batch = len(x)
    responses_per_image = len(mixing) * prod(window.output_size(x.shape[1:3]))
    largest_size = min(_MAX_RESPONSES // responses_per_image, batch)
    sizes = [size for size in range(_MIN_MICRO_BATCH, largest_size + 1) if batch % size == 0]
    micro_batch_size = max(sizes, default=1)

    @jax.checkpoint
    def run_micro_batch(images: Array) -> Array:
        return planar.swap(planar_layer(planar.swap(images), bank, mixing, bias, window))

    y = lax.map(run_micro_batch, x.reshape(-1, micro_batch_size, *x.shape[1:]))
    return y.reshape(batch, *y.shape[2:])
