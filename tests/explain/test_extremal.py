import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxperturb as jp
from jaxperturb.explain.smooth_max import area_error
from tests.helpers import assert_close, channels_first
from torch_bridge.validation.extremal import replay_extremal
from torch_bridge.validation.parity import pixel_module

pytestmark = pytest.mark.float32

SMALL = {"spacing": 3, "mask_sigma": 5.0, "blur_sigma": 3.0}
_area_error = jax.jit(area_error)


@given(area=st.floats(0.01, 1), levels=st.sampled_from([2, 7, 10**6]))
def test_the_area_term_equals_its_sorted_form(area, levels):
    mask = np.float32(np.random.default_rng(0).integers(0, levels, (13, 9)) / (levels - 1))
    goal = np.arange(mask.size) >= int(mask.size * (1 - area) + 1e-3)
    np.testing.assert_allclose(
        _area_error(mask, area), np.square(np.sort(mask, None) - goal).mean(), atol=1e-6
    )


@pytest.mark.parametrize("game", ["deletion", "both"])
def test_steps_follow_the_reference(model, module, images, game):
    method = jp.ExtremalPerturbation(lr=0.1, area_weight=5.0, growth=1.1, game=game, **SMALL)
    ours, theirs = replay_extremal(method, model, pixel_module(module, model), images[:2], 5)
    assert_close(ours["loss"], theirs["loss"], 1e-4)
    assert_close(ours["region"], theirs["region"], 1e-3)


@pytest.mark.filterwarnings("ignore:torch.meshgrid")
def test_all_areas_together_match_torchray(model, module, images):
    peer = pytest.importorskip("torchray.attribution.extremal_perturbation")
    areas, options = (
        [0.1, 0.4],
        {"preset": "published", "steps": 40, "spacing": 3, "mask_sigma": 6.0},
    )
    found = jp.extremal_perturbation(model, images[:2], [3, 5], area=areas, **options)
    assert found.mask.shape == (2, 2, 20, 24) and found.saliency.shape == (2, 20, 24)
    masks, history = peer.extremal_perturbation(
        pixel_module(module, model),
        channels_first(images[1:2]),
        5,
        areas,
        max_iter=40,
        step=3,
        sigma=6,
    )
    # TorchRay's sort puts equal entries in an order of its own, so the masks differ a little.
    assert np.abs(found.mask[1] - masks[:, 0].numpy()).mean() < 0.02
    assert_close(found.history["loss"][1], -history.sum(1).mean(0), 5e-3)


@pytest.mark.parametrize("options", [{"area": 0}, {"area": []}, {"game": "x"}, {"spacing": 0}])
def test_bad_settings_are_named(model, images, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jp.extremal_perturbation(model, images, **options)
