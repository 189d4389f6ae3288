"""Users who turn on 64-bit JAX for their own maths get the same float32 results."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxperturb as jp


def patched(model, images, **moves):
    patch = jp.train_patch(model, images, 3, steps=2, **moves)
    return jp.try_patch(model, images, patch).patched


@pytest.mark.parametrize(
    ("method", "field"),
    [
        (partial(jp.pixel_mask, steps=2, jitter=0), "mask"),
        (partial(jp.meaningful_perturbation, steps=2, jitter=0), "mask"),
        (partial(jp.extremal_perturbation, steps=2), "mask"),
        (partial(jp.apgd, steps=2, early_exit=False), "adversarial"),
        (partial(jp.fool, targets=2, steps=2), "adversarial"),
        (lambda model, x: jp.score_maps(model, x, jp.grad_cam(model, x), steps=2), "insertion"),
        (jp.remove_patch, "restored"),
        (patched, None),
        (partial(patched, shape="round", max_angle=20, scales=(0.9, 1.1)), None),
    ],
)
@pytest.mark.slow
def test_results_do_not_depend_on_x64(model, images, method, field):
    def run():
        found = method(model, images[:2])
        return np.asarray(getattr(found, field) if field else found)

    expected = run()
    jax.config.update("jax_enable_x64", True)
    try:
        found = run()
    finally:
        jax.config.update("jax_enable_x64", False)
    assert found.dtype == np.float32
    assert np.mean(np.abs(found - expected) > 1e-3) < 0.01
