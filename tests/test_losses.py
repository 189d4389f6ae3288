import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxperturb import losses

MASK = jnp.array([[0.0, 1.0, 1.0], [0.5, 0.5, 1.0]])


def test_values_worked_by_hand():
    assert losses.l1(MASK - 1) == pytest.approx(2 / 6)
    assert losses.squared_total_variation(MASK) == pytest.approx((0.5 + 1.25) / 6)
    assert losses.total_variation(MASK, 3) == pytest.approx(0.25 / 3 + 1.125 / 4)
    logits = jnp.log(jnp.array([1.0, 3.0, 4.0]))
    assert losses.probability(logits, 1) == pytest.approx(3 / 8)
    assert losses.log_odds(logits, 1) == pytest.approx(np.log(3 / 5))
    assert losses.cross_entropy(logits, 1) == pytest.approx(-np.log(3 / 8))


@pytest.mark.parametrize("beta", [0.5, 1, 3])
def test_a_constant_mask_has_no_variation_and_no_gradient(beta):
    value, gradient = jax.value_and_grad(losses.total_variation)(jnp.ones((4, 1)), beta)
    assert value == 0
    assert not gradient.any()


def test_cross_entropy_keeps_its_gradient_where_the_model_is_sure():
    gradient = jax.grad(losses.cross_entropy)(jnp.array([30.0, 0.0]), 0)
    np.testing.assert_allclose(gradient, [-np.exp(-30), np.exp(-30)], rtol=1e-4)
