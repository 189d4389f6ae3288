import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.nn import functional

from jaxperturb.ops import filters, noise
from jaxperturb.ops.nonsmooth import absolute, absolute_power, clamp
from tests.helpers import assert_close, random_array

pytestmark = pytest.mark.float32

sides = st.tuples(st.integers(1, 30), st.integers(1, 30))


@given(before=sides, after=sides)
def test_resize_is_torchs_bilinear(before, after):
    mask = random_array(*before)
    expected = functional.interpolate(torch.tensor(mask)[None, None], after, mode="bilinear")
    assert_close(filters.resize(mask, after), expected[0, 0])


@pytest.mark.parametrize(("sigma", "size", "taps"), [(5, 11, 11), (1.5, None, 11), (10, None, 61)])
def test_blur_is_opencvs(sigma, size, taps):
    image = random_array(21, 40, 3)
    blurred = jax.jit(lambda x: filters.gaussian_blur(x, sigma, size))(image)
    assert_close(blurred, cv2.GaussianBlur(image, (taps, taps), sigma))


def test_shift_moves_content_and_repeats_the_edge():
    moved = filters.shift(jnp.arange(9).reshape(3, 3), jnp.array([1, -1]))
    assert moved.tolist() == [[1, 2, 2], [1, 2, 2], [4, 5, 5]]


@pytest.mark.parametrize("level", [0.0, 0.3, 1.0])
def test_a_flat_map_scales_to_zeros(level):
    rounded = filters.resize(jnp.full((7, 7), level), (30, 33))
    assert not filters.min_max_scale(rounded).any()


def test_derivatives_at_non_smooth_points():
    points = jnp.array([-0.5, 0.0, 0.5, 1.0, 1.5])
    assert jax.vmap(jax.grad(clamp))(points).tolist() == [0, 1, 1, 1, 0]
    assert jax.vmap(jax.grad(absolute))(points).tolist() == [-1, 0, 1, 1, 1]
    assert jax.grad(absolute_power)(0.0, 0.5) == 0
    assert jax.grad(absolute_power)(-4.0, 0.5) == pytest.approx(-0.25)


@pytest.mark.parametrize(("draw", "cdf"), [(noise.uniform, "uniform"), (noise.normal, "norm")])
def test_noise_has_the_right_distribution_and_depends_only_on_its_key(draw, cdf):
    keys = jax.random.split(jax.random.key(0), 3)
    batch = np.asarray(jax.vmap(lambda key: draw(key, (100, 101, 3)))(keys))
    assert stats.kstest(batch.ravel(), cdf).pvalue > 0.01
    assert np.abs(np.corrcoef(batch.reshape(3, -1)) - np.eye(3)).max() < 0.02
    assert_close(draw(keys[1], (100, 101, 3)), batch[1], 1e-6)
