from functools import partial

import jax
import numpy as np
import pytest
from scipy import stats

import jaxperturb as jp
from jaxperturb.explain.controls import rank_correlation, with_random_weights
from jaxperturb.intervals import mean_interval, median_interval
from tests.helpers import assert_close, linear_model, random_array

MODEL = linear_model((8, 8, 3), 4, random_array(192, 4) / 4)
IMAGES = np.random.default_rng(0).random((7, 8, 8, 3), np.float32)


def brightness(model, images, targets):
    return jp.Explanation.from_maps(model, images, images, targets)


@pytest.fixture(scope="module")
def found():
    methods = {"ours": "occlusion", "blind": brightness, "a|<b>": IMAGES[..., 0]}
    return jp.compare_methods(MODEL, IMAGES, methods, 1, steps=4, random_weights=5, key=3)


def test_scores_are_those_of_separate_calls(found):
    assert found.names == ("ours", "blind", "a|<b>", "random", "centre")
    for name, maps in ("ours", jp.occlusion(MODEL, IMAGES, 1)), ("a|<b>", IMAGES[..., 0]):
        alone = jp.score_maps(MODEL, IMAGES, maps, 1, steps=4, key=3)
        for score in "insertion", "deletion", "road", "conciseness":
            assert_close(getattr(found.scores[name], score), getattr(alone, score), 1e-4)


def test_differences_are_paired_as_in_scipy(found):
    first, second = (found.scores[name].insertion for name in ("blind", "ours"))
    low, high = stats.ttest_rel(first, second).confidence_interval()
    gap = found.difference("blind", "ours")["insertion"]
    assert (gap.low, gap.high, gap.size) == pytest.approx((low, high, 7), abs=1e-6)
    assert f"{(low + high) / 2:+.3f} ± {(high - low) / 2:.3f}" in found.table(minus="ours")
    assert "pointing" not in str(found) and r"a\|\<b>" in str(found)


def test_random_weights_expose_a_method_that_ignores_the_model(found):
    likeness = found.random_weights
    assert_close(likeness["blind"][:5], np.ones(5))
    assert abs(likeness["ours"][:5].mean()) < 0.4
    assert np.isnan([*likeness["ours"][5:], *likeness["a|<b>"]]).all()


def test_shuffling_keeps_each_units_weights():
    shuffled = with_random_weights(MODEL, jax.random.key(0)).weights
    assert_close(np.sort(shuffled, 0), np.sort(MODEL.weights, 0), 0)
    assert (shuffled != MODEL.weights).mean() > 0.9
    assert with_random_weights(jp.Classifier(lambda x: x.mean((1, 2))), jax.random.key(0)) is None


def test_statistics_equal_scipys():
    first, second = random_array(2, 9, 9)
    expected = stats.spearmanr(first.ravel(), second.ravel())[0]
    assert rank_correlation(first, second) == pytest.approx(expected)
    for count in 6, 17, 81:
        values = first.ravel()[:count]
        ends = stats.quantile_test(values).confidence_interval()
        assert median_interval([*values, np.nan])[1:] == (ends.low, ends.high, count)
    assert np.isnan([median_interval(first[0, :5]).low, mean_interval([1.0]).low]).all()


def test_the_figure_has_a_column_for_each_method(found):
    titles = [axes.get_title() for axes in found[:2].plot().axes]
    assert titles[1:4] == ["ours", "blind", "a|<b>"] and len(titles) == 8


@pytest.mark.parametrize(
    "methods, message",
    [
        ([], "no methods"),
        (["rise", "rise"], "called 'rise'"),
        ({"centre": "rise"}, "called 'centre'"),
        (["gradcam"], "hires-cam"),
        ([IMAGES], "need a name"),
        ([partial(jp.rise, mask=3)], "`mask` is not a setting"),
        ({"few": IMAGES[:2]}, r"maps are \(7"),
    ],
)
def test_wrong_methods_are_refused(methods, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jp.compare_methods(MODEL, IMAGES, methods)


def test_an_explanation_of_another_class_is_refused(found):
    with pytest.raises(ValueError, match="other images or classes"):
        jp.compare_methods(MODEL, IMAGES, {"ours": found.explanations["ours"]}, 2)
