import jax
import numpy as np
import pytest
import torch
from scipy import ndimage

import jaxperturb as jp
from jaxperturb.ops.harmonic import harmonic_fill
from tests.helpers import channels_first, channels_last, random_array
from torch_bridge.reference import Normalized


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("pytorch_grad_cam.metrics.road")


@pytest.mark.parametrize("smoothness, removed", [(0, 0.9), (6, 0.5), (6, 0.999), (6, 0)])
def test_holes_are_filled_as_by_a_sparse_solver(peer, smoothness, removed):
    image = np.random.default_rng(0).random((45, 54, 3), np.float32)
    field = ndimage.gaussian_filter(random_array(45, 54), smoothness)
    hole = field < np.quantile(field, removed)
    expected = image
    if hole.any():
        filled = peer.NoisyLinearImputer(noise=0)(
            channels_first(image), torch.tensor(~hole).float()
        )
        expected = channels_last(filled)
    ours = jax.jit(harmonic_fill)(np.where(hole[..., None], np.nan, image), hole)
    np.testing.assert_allclose(ours, expected, atol=2e-3)


def test_road_equals_pytorch_grad_cams(peer, module, model, images):
    pixels = ndimage.gaussian_filter(images[:2], (0, 1, 1, 0), mode="wrap")
    pixels = np.clip(5 * pixels - 2, 0, 1)
    maps = pixels[..., 0] - pixels[..., 1]
    on_pixels = Normalized(module, model.mean, model.std)
    classes = on_pixels(channels_first(pixels)).argmax(1)
    targets = [lambda logits, index=index: logits.softmax(0)[index] for index in classes]
    # The peer's thresholds need maps in [0, 1].
    scaled = (maps - maps.min()) / np.ptp(maps)
    expected = peer.ROADCombined()(channels_first(pixels), scaled, targets, on_pixels)
    assert np.abs(expected).min() > 0.01
    np.testing.assert_allclose(
        jp.score_maps(model, pixels, maps, steps=2).road, expected, atol=2e-3
    )
