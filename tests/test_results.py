"""Results in a notebook, and inputs from PyTorch, Pillow and Captum."""

import inspect
from io import BytesIO

import jax
import numpy as np
import pytest
import torch
from captum.attr import InputXGradient
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

import jaxperturb as jp
import torch_bridge as tb
from tests.helpers import assert_close, channels_first, linear_model

SHAPE = (6, 7, 3)
MODEL = linear_model(SHAPE, 4)
IMAGES = np.random.default_rng(0).random((5, *SHAPE), np.float32)


@pytest.fixture(scope="module")
def results(model, images):
    explanation = jp.Explanation.from_maps(model, images, images - 0.5, targets=9)
    patches = jp.train_patch(model, images, 9, corners=(1, 1), size=5, steps=1)
    return {
        "Explanation": explanation,
        "Scores": jp.score_maps(model, images, explanation, steps=2),
        "Attack": jp.Attack.from_images(model, images, 1 - images),
        "Robustness": jp.robustness(MODEL, IMAGES, 1, eps=[0.1, 0.001], attack="pgd", steps=2),
        "Patch": patches,
        "PatchTrial": jp.try_patch(model, images, patches),
        "Defence": jp.remove_patch(model, images),
        "Certificate": jp.certify_patch(MODEL, IMAGES, masks=2),
    }


KINDS = [
    "Explanation",
    "Scores",
    "Attack",
    "Robustness",
    "Patch",
    "PatchTrial",
    "Defence",
    "Certificate",
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_is_short_and_has_a_row_for_each_image(results, kind):
    result = results[kind]
    assert len(result) == len(list(result)) == 5 and len(result[1:3]) == 2 and not len(result[[]])
    for shown in (result, result[0], result[:0]):
        assert repr(shown).startswith(f"{kind}(") and len(repr(shown)) < 130
        assert "(...)" not in repr(shown)
    with pytest.raises(IndexError):
        result[5]
    with pytest.raises(TypeError, match="single"):
        len(result[-1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_draws_itself_inline_and_as_vectors(results, kind):
    result = results[kind][:1]
    assert Image.open(BytesIO(result._repr_png_())).width > 200
    figure, pdf, svg = result[0].plot(), BytesIO(), BytesIO()
    figure.savefig(pdf, format="pdf")
    figure.savefig(svg, format="svg")
    assert pdf.getvalue().startswith(b"%PDF") and b"<svg" in svg.getvalue()


def test_a_figure_shows_the_chosen_images_and_names_as_text(results, images):
    figure = results["Explanation"].plot([3, 1])
    originals = [axes for axes in figure.axes if axes.get_title().startswith("Original")]
    shown = np.stack([axes.images[0].get_array() for axes in originals])
    np.testing.assert_array_equal(shown, np.rint(255 * images[[3, 1]]))
    assert "=cmd $x_$ [/b]" in originals[0].get_title()


def test_a_curve_is_drawn_from_zero_up(results):
    curve = results["Robustness"]
    accuracy = curve.plot().axes[0].lines[0]
    assert_close(accuracy.get_xdata(), [0, 0.001, 0.1])
    assert_close(
        accuracy.get_ydata(), 100 * np.array([curve.clean_accuracy, *curve.accuracy[::-1]])
    )


def test_a_sweep_has_runs_and_a_figure():
    swept = jp.sweep(jp.pgd, MODEL, IMAGES, grid={"eps": [0.01, 0.1, 0.2]}, steps=2)
    assert [run.settings["eps"] for run in swept[1:]] == [0.1, 0.2]
    assert len(swept.plot([0, 4]).axes) == (1 + len(swept)) * 2


@given(st.lists(st.integers(-5, 4), max_size=6))
def test_indexing_selects_as_numpy_does(results, rows):
    attack, curve = jax.device_get((results["Attack"], results["Robustness"]))
    np.testing.assert_array_equal(attack[rows].adversarial, attack.adversarial[rows])
    np.testing.assert_array_equal(attack[rows].images, attack.images[rows])
    np.testing.assert_array_equal(curve[rows].flipped, curve.flipped[:, rows])
    np.testing.assert_array_equal(curve[rows].eps, curve.eps)


def test_a_result_can_be_printed_under_jit_and_after_a_tree_map(results):
    seen = []
    jax.eval_shape(lambda attack: seen.append(repr(attack)), results["Attack"])
    assert seen == ["Attack(shape (5,))"]
    assert repr(jax.tree.map(np.shape, results["Attack"])) == "Attack(...)"


def test_tensors_that_need_gradients_are_read():
    tensor, labels = torch.tensor(IMAGES, requires_grad=True), torch.tensor([0, 1, 2, 3, 0])
    eps = torch.full((5,), 0.1, requires_grad=True)
    expected = jp.pgd(MODEL, IMAGES, labels.numpy(), eps=0.1, steps=2).adversarial
    for images in (tensor, list(tensor)):
        assert_close(jp.pgd(MODEL, images, labels, eps=eps, steps=2).adversarial, expected, 0)
    assert_close(MODEL(tensor.bfloat16()), MODEL(IMAGES), 0.02)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "CMYK"])
def test_a_pil_image_is_read_as_its_file_is(model, mode, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = tmp_path / ("a.jpg" if mode == "CMYK" else "a.png")
    Image.fromarray(pixels).convert(mode).save(path, exif=exif)
    with Image.open(path) as picture:
        assert_close(model(picture), model(jp.load_images([path], model)), 0)
        assert picture.size == (30, 40)  # the caller's image is not turned


def test_pil_images_of_the_models_size_are_taken_as_they_are():
    pixels = np.uint8(255 * IMAGES)
    assert_close(MODEL([Image.fromarray(image) for image in pixels]), MODEL(pixels), 0)


def test_captums_maps_are_read_in_its_own_layout(model, module, images):
    batch = tb.to_batch(images, model).requires_grad_()
    theirs = InputXGradient(module).attribute(batch, target=2)
    explanation = jp.Explanation.from_maps(model, images, theirs, 2)
    summed = theirs.detach().sum(1).numpy()
    assert_close(explanation.attribution.sum(3), summed)
    assert_close(channels_first(explanation.attribution), theirs.detach(), 0)
    expected = jp.score_maps(model, images, summed, 2, steps=2).insertion
    for maps in (theirs, theirs.sum(1, keepdim=True), explanation):
        assert_close(jp.score_maps(model, images, maps, 2, steps=2).insertion, expected)


TAKING_A_MODEL = [
    function
    for function in (getattr(jp, name) for name in jp.__all__)
    if inspect.isfunction(function) and "model" in inspect.signature(function).parameters
]


@pytest.mark.parametrize(
    "function",
    [*TAKING_A_MODEL, jp.Explanation.from_maps, jp.Attack.from_images, jp.PGD().init, tb.to_torch],
    ids=lambda function: function.__name__,
)
def test_a_pytorch_module_is_told_to_be_converted(function, module):
    parameters = inspect.signature(function).parameters.values()
    required = {
        p.name: IMAGES for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD
    }
    with pytest.raises(TypeError, match=r"(?s)convert it first.*torch_bridge\.convert\(module"):
        function(**required | {"model": module})
