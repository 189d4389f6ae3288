"""Settings of the pure level that could go wrong in silence."""

import jax
import numpy as np
import pytest

import jaxperturb as jp
from jaxperturb.checks import typed_key
from jaxperturb.ops.noise import sample_keys
from tests.helpers import assert_close

pytestmark = pytest.mark.float32

SHAPE = (4, 4, 1)


@pytest.mark.parametrize("kind", [jp.PixelMask, jp.MeaningfulPerturbation])
def test_a_decay_needs_its_steps(kind):
    with pytest.raises(ValueError, match="decay needs steps"):
        kind(decay=0.5)
    assert kind(decay=0.0) == kind() and kind(decay=0.5, steps=9).decay == 0.5


def _noisy(x, key):
    return x.reshape(len(x), -1)[:, :2] + jax.random.normal(key, (len(x), 2))


@pytest.mark.parametrize("method", [jp.PGD(), jp.Fool()])
def test_a_step_averages_as_many_draws_of_the_model_as_were_asked_for(method):
    model, key = jp.Classifier(_noisy, input_shape=SHAPE, stochastic=True), jax.random.key(3)
    state = method.init(model, np.full(SHAPE, 0.5, np.float32), 0, eps=0.0)
    _, terms = jax.jit(method.step)(model, state, method.draw(state, key, 12), key)
    logits = model.apply(np.full((12, *SHAPE), 0.5, np.float32), sample_keys(key, np.arange(12)))
    lead = (logits[:, 0] - logits[:, 1]).mean()
    assert_close(terms["margin"], lead if method.targeted else -lead)


def test_seeds_of_more_than_32_bits_differ():
    seeds = 0, 5, 2**32, 2**32 + 5, 2**40, 2**64 - 1
    assert len({float(jax.random.uniform(typed_key(seed))) for seed in seeds}) == len(seeds)
    assert typed_key(5) == jax.random.key(5)
    with pytest.raises(ValueError, match="A seed is a whole number"):
        typed_key(2**64)


def test_a_defended_model_still_searches_in_bfloat16(model):
    guarded = jp.defended(model.with_bfloat16())
    inner = guarded.for_search(long_job=True).weights.model
    assert "bfloat16_conv" in {node.op for node in inner.function.nodes}
