import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import jaxperturb as jp
from jaxperturb.io.images import sample_images
from jaxperturb.ops.filters import gaussian_blur

SHAPE = (72, 96, 3)


def _alarmed_by_magenta(x):
    """Class 1 wherever enough pixels are magenta, which no photograph here has."""
    magenta = jax.nn.softplus(20 * (x[..., 0] + x[..., 2] - 2 * x[..., 1] - 0.6)) / 20
    cells = checkpoint_name(magenta.reshape(-1, 9, 8, 12, 8, 1).mean((2, 4)), "cells")
    return jnp.stack([jnp.full(len(x), 2.0), 8 * cells.sum((1, 2, 3))], 1)


@pytest.fixture(scope="session")
def gullible():
    return jp.Classifier(_alarmed_by_magenta, input_shape=SHAPE)


@pytest.fixture(scope="session")
def scenes():
    """Softened, as a lens leaves them."""
    return np.asarray(jax.vmap(lambda x: gaussian_blur(x, 1.0))(sample_images(SHAPE, 4)))
