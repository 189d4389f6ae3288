"""WaveletX and ShearletX, against their PyTorch reference and the maths."""

import jax
import numpy as np
import pytest

import jaxperturb as jp
from jaxperturb.ops.frames import Frame
from tests.helpers import assert_close, linear_model, random_array, relative_error
from torch_bridge.reference import Normalized
from torch_bridge.validation.frames import replay_frame_mask

pytestmark = pytest.mark.float32


@pytest.mark.parametrize("method", [jp.WaveletMask(levels=2), jp.ShearletMask(scales=3)])
def test_steps_equal_the_reference(module, model, images, method):
    on_pixels = Normalized(module, model.mean, model.std)
    ours, theirs = replay_frame_mask(method, model, on_pixels, images[:2], steps=3, samples=2)
    for name in "loss", "probability", "l1", "spatial":
        assert_close(ours[name], theirs[name], 1e-4)
    for name in "gradient", "mask", "perturbed":
        assert relative_error(ours[name], theirs[name]) < 5e-3


@pytest.mark.parametrize("colours", [1, 3])
def test_blending_band_by_band_has_all_gradients_of_the_plain_form(colours):
    frame, direction = jp.Shearlets((6, 7), 1), random_array(6, 7, 3)
    leads = (), (3,), (colours,)
    arrays = [random_array(*lead, *frame.shape, seed=n) for n, lead in enumerate(leads)]

    def pulled_back(blend):
        return jax.jit(lambda *a: jax.vjp(lambda *a: blend(frame, *a), *a)[1](direction))(*arrays)

    jax.tree.map(assert_close, pulled_back(jp.Shearlets.blend), pulled_back(Frame.blend))


@pytest.mark.parametrize("explain", [jp.wavelet_mask, jp.shearlet_mask])
@pytest.mark.slow
def test_half_a_mask_retains_half_the_norm_and_all_the_entropy(explain):
    model = linear_model((9, 11, 1), 3)
    images = 0.8 * np.random.default_rng(0).random((2, 9, 11, 1), np.float32)
    found = explain(model, images, steps=0, mask_init=0.5)
    brightest = images.max((1, 2, 3))
    assert_close(found.perturbed, images / brightest[:, None, None, None])
    assert_close(found.retained, [[0.5, 1], [0.5, 1]], 1e-4)

    # The scores are of the masked image itself, and not of saliency·image.
    scores = jp.score_maps(model, images, found, steps=1)
    kept = model.head().value(np.asarray(model(found.perturbed)), found.targets) / found.probability
    assert_close(scores.conciseness, kept * brightest, 1e-4)
    assert_close(scores.conciseness_l1, 2 * kept, 1e-4)
    assert_close(scores.conciseness_entropy, kept, 1e-4)
