import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxperturb as jp
from tests.helpers import assert_close, random_array

pytestmark = pytest.mark.float32
SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40))


@pytest.mark.filterwarnings("ignore:Level value")
@settings(max_examples=8)
@given(SIZES, st.integers(1, 5), st.sampled_from([1, 2, 3, 10]), st.sampled_from([1, 3]))
def test_wavelets_equal_pywavelets_and_invert(size, levels, order, channels):
    pywt = pytest.importorskip("pywt")
    image, wavelets = random_array(*size, channels), jp.Wavelets(size, levels, order)
    coefficients = jax.jit(wavelets.analyse)(image)
    low, *details = pywt.wavedec2(np.moveaxis(image, 2, 0), f"db{order}", "zero", levels)
    expected = [low, *(np.stack(level, 1) for level in details)]
    for ours, theirs in zip(jax.jit(wavelets.split)(coefficients), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
    assert_close(jax.jit(wavelets.synthesise)(coefficients), image)


def test_the_published_sizes():
    assert [shape[-1] for shape in jp.Wavelets((256, 256)).group_shapes] == [
        12,
        12,
        20,
        36,
        67,
        130,
    ]
    assert jp.Shearlets((256, 256)).shape == (49, 256, 256)


@settings(max_examples=8)
@given(SIZES, st.integers(1, 4))
def test_shearlets_invert_and_keep_energy(size, scales):
    image, shearlets = random_array(*size, 2), jp.Shearlets(size, scales)
    coefficients = jax.jit(shearlets.analyse)(image)
    assert_close(jax.jit(shearlets.synthesise)(coefficients), image)
    assert np.square(np.asarray(coefficients)).sum() == pytest.approx((image**2).sum(), rel=1e-4)


@pytest.mark.parametrize(
    "down, across, band", [(0, 0, 0), (0, 4, 1), (4, 4, 3), (8, 0, 13), (8, 16, 19), (16, -16, 29)]
)
def test_a_wave_lands_in_the_band_of_its_scale_and_direction(down, across, band):
    """On 96 pixels, the first three scales peak at 4, 8 and 16 periods."""
    rows, columns = np.mgrid[:96, :96]
    wave = np.cos(2 * np.pi * (down * rows + across * columns) / 96, dtype=np.float32)
    energy = np.square(jp.Shearlets((96, 96)).analyse(wave[..., None])[0]).sum((1, 2))
    assert energy[band] / energy.sum() == pytest.approx(1, abs=1e-4)


def test_wrong_shapes_and_settings_are_named():
    with pytest.raises(ValueError, match=r"size \(8, 8\), not float32 \(3, 8, 8\)"):
        jp.Wavelets((8, 8)).analyse(random_array(3, 8, 8))
    with pytest.raises(ValueError, match=r"\(9, 8, 8\) coefficients, not \(8, 8\)"):
        jp.Shearlets((8, 8), 1).synthesise(random_array(9, 8, 8))
    with pytest.raises(ValueError, match="scales is a whole number from 1 to 6"):
        jp.Shearlets((8, 8), 0)
    with pytest.raises(ValueError, match=r"size is an image's \(H, W\)"):
        jp.Wavelets((8, 8, 3))
