from functools import partial

import numpy as np
import pytest

import jaxperturb as jp
from tests.helpers import assert_close, linear_model, random_array

LINEAR = linear_model((20, 24, 3), 4, 0.1 * random_array(1440, 4))


@pytest.mark.slow
def test_twelve_settings_compile_once_and_equal_separate_calls(images, compilations):
    grid = {"l1": [0.5, 2, 8], "lr": [0.05, 0.2], "steps": [3, 5]}
    options = {"noise_samples": 1, "ids": [7, 8]}
    found = jp.sweep(jp.pixel_mask, LINEAR, images[:2], [1, 2], grid=grid, seeds=[0, 5], **options)
    assert compilations.count("jit(advance)") == 1 and len(found.runs) == 24
    assert [(*run.settings.values(), run.seed) for run in found.runs[1:3]] == [
        (0.5, 0.05, 3, 5),
        (0.5, 0.05, 5, 0),
    ]
    table = found.table()
    for number, run in enumerate(found.runs):
        alone = jp.pixel_mask(LINEAR, images[:2], [1, 2], key=run.seed, **run.settings, **options)
        assert_close(run.result.mask, alone.mask, 1e-3)
        row = table[2 * number + 1]
        assert row.items() >= (run.settings | {"image": 1, "seed": run.seed, "targets": 2}).items()
        assert_close(row["last_loss"], alone.history["loss"][1, -1], 1e-4)


@pytest.mark.parametrize(
    ("method", "grid", "field"),
    [
        (jp.pgd, {"eps": [0, 0.002, 0.01], "step_size": [0.001, 0.003]}, "adversarial"),
        (partial(jp.fool, early_exit=False), {"lr": [0.001, 0.004]}, "adversarial"),
        (jp.meaningful_perturbation, {"noise_std": [0, 0.5], "decay": [0, 1]}, "mask"),
    ],
)
@pytest.mark.slow
def test_other_methods_sweep_the_same_way(images, method, grid, field):
    labels = np.array([0, 1, 2])
    found = jp.sweep(method, LINEAR, images[:3], labels, grid=grid, steps=3)
    results = [getattr(run.result, field) for run in found.runs]
    assert not np.allclose(results[-1], results[-2])
    for run, result in zip(found.runs, results, strict=True):
        assert_close(
            result,
            getattr(method(LINEAR, images[:3], labels, steps=3, **run.settings), field),
            1e-3,
        )
    assert jp.contact_sheet(found).height > 100 * len(found.runs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"l2": [1]}}, "`l2` is not a setting"),
        ({"grid": {"l1": 1}}, "list of values"),
        ({"grid": {"l1": [1]}, "l1": 2}, "both swept and fixed"),
        ({"grid": {"l1": [1, -1]}}, "l1 is a number of at least 0"),
        ({"grid": {"l1": range(200), "tv": range(200)}}, "10,000"),
    ],
)
def test_a_bad_grid_is_named(images, options, message):
    with pytest.raises(ValueError, match=message):
        jp.sweep(jp.pixel_mask, LINEAR, images, **options)
