import jax
import numpy as np
import pytest
import torch
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from tests.helpers import jax_pass, linear_model, random_array, relative_error


def test_the_search_rounds_and_the_results_do_not(model, images):
    rounding, direction = model.with_bfloat16(), random_array(5, 10)
    passes = [jax_pass(model.frozen(bfloat16=half), images, direction) for half in (True, False)]
    assert all(1e-4 < relative_error(*pair) < 0.05 for pair in zip(*passes, strict=True))

    found = jp.pixel_mask(rounding, images, steps=2, preset="published", noise_samples=1)
    exact = jax.nn.softmax(model(images)).max(1)
    np.testing.assert_allclose(found.probability, exact, 1e-5)
    assert 1e-4 < relative_error(found.history["probability"][:, 0], exact) < 0.1


def test_an_image_is_not_robust_because_bfloat16_is_blind():
    """The classes' weights differ by less than bfloat16 can hold, so its gradient is zero."""
    layer = nn.Linear(4, 2).requires_grad_(False)
    layer.weight.copy_(torch.tensor([[1.0], [1.001]]).expand(2, 4))
    layer.bias.copy_(torch.tensor([0.00235, 0]))
    model = tb.convert(nn.Sequential(nn.Flatten(), layer), (1, 4, 1)).with_bfloat16()
    images = np.full((2, 1, 4, 1), 0.5, np.float32)
    found = jp.pgd(model, images, 0, eps=[0.1, 0.05], steps=5, loss="margin")
    assert found.success.tolist() == [True, False] and not found.zero_gradient.any()
    np.testing.assert_array_equal(found.logits, model(found.adversarial))


def test_a_function_is_refused():
    with pytest.raises(ValueError, match="for converted models"):
        linear_model((2, 2, 1), 2).with_bfloat16()
