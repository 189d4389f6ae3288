import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxperturb.viz.wording import as_typed, mean_cell, rate, wilson_interval


@given(st.integers(0, 300), st.integers(0, 300))
def test_a_rates_interval_is_wilsons(hits, misses):
    total = max(1, hits + misses)
    expected = stats.binomtest(hits, total).proportion_ci(method="wilson")
    assert wilson_interval(hits, total) == pytest.approx(tuple(expected), abs=1e-6)


def test_a_rate_names_its_counts_and_an_empty_one_claims_nothing():
    assert rate(0, 10, "cats") == "0 of 10 cats: 0.0% (95% interval 0.0 to 27.8%)"
    assert rate(0, 0, "cats") == "0 of 0 cats"


def test_a_mean_has_its_t_interval_and_count():
    values = [1.0, 2.0, 4.0, 9.0]
    _, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_cell(values) == f"4 ± {high - 4:.2g} (n = 4)"


@pytest.mark.parametrize(
    ("value", "text"),
    [(2 / 255, "2/255"), (float(np.float32(0.5 / 255)), "0.5/255"), (0.03, "0.03"), (0.2, "0.2")],
)
def test_radii_read_as_they_were_typed(value, text):
    assert as_typed(value) == text
