"""Binary, multi-label and regression heads, on a model whose right answers are known.

Each output is a multiple of one colour's mean, so a square of that colour is its only evidence.
"""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.model.heads import Binary, Head, Multilabel, Regression
from tests.helpers import assert_close, channels_first, random_array

SHAPE = (16, 16, 3)
RED, GREEN = np.zeros((2, 16, 16), bool)
RED[2:6, 2:6] = GREEN[9:13, 10:14] = True
IMAGE = np.stack([RED, GREEN, 0 * RED], 2)[None].astype(np.float32)
EXPLAINERS = [jp.grad_cam, jp.meaningful_perturbation, jp.pixel_mask, jp.extremal_perturbation]
EXPLAINERS += [jp.integrated_gradients, jp.occlusion, partial(jp.rise, cells=4)]


def network(weight, bias, *ending):
    """A square adds `weight` / 16 to the outputs."""
    features, head = nn.Conv2d(3, 3, 1), nn.Linear(3, len(bias))
    features.weight.data, features.bias.data = torch.eye(3).view(3, 3, 1, 1), torch.zeros(3)
    head.weight.data, head.bias.data = torch.tensor(weight).float(), torch.tensor(bias).float()
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head, *ending)


LABELS = network([[128, 0, 0], [0, 96, 0], [0, 0, 96]], [-4, -4, -3], nn.Sigmoid())  # 4, 2, -3
TASKS = "binary", "multilabel", "regression"


@pytest.fixture(scope="module")
def binary():
    return tb.convert(network([[0, -96, 0]], [1]), SHAPE)  # -5


@pytest.fixture(scope="module")
def multilabel():
    return tb.convert(LABELS, SHAPE, class_names=["red", "green", "blue"])


@pytest.fixture(scope="module")
def regression():
    return tb.convert(
        network([[0, 3200, 0]], [900]), SHAPE, task="regression", tolerance=32
    )  # 1100


@pytest.mark.parametrize("explain", EXPLAINERS)
@pytest.mark.parametrize(
    ("task", "target", "value"),
    [("binary", None, 0.99331), ("multilabel", "green", 0.88080), ("regression", None, 1100)],
)
def test_every_explainer_marks_the_outputs_own_evidence(request, explain, task, target, value):
    found = explain(request.getfixturevalue(task), IMAGE, target)
    saliency = np.asarray(found.saliency[0])
    assert saliency[GREEN].mean() > 2 * saliency[RED].mean() + 0.2
    assert found.probability[0] == pytest.approx(value, rel=1e-4) and found.notes == [""]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_scores_rank_the_true_map_first(request, task):
    maps, target = np.stack([GREEN, RED]), int(task == "multilabel")
    scores = jp.score_maps(
        request.getfixturevalue(task), IMAGE.repeat(2, 0), maps, target, steps=16
    )
    assert scores.deletion[0] + 0.2 < scores.deletion[1] <= 1
    assert scores.insertion_curve.min() >= 0 and scores.insertion_curve.max() <= 1


# A change of eps in every pixel moves a logit by eps·weight up, and by a sixteenth of that down.
@pytest.mark.parametrize(
    ("task", "label", "least"),
    [
        ("multilabel", "green", 2 / 6),
        ("multilabel", [[1, 1, 0]], 3 / 96),
        ("multilabel", None, 3 / 96),
        ("binary", 0, 5 / 6),
        ("regression", 1100, 32 / 3000),
    ],
)
@pytest.mark.slow
def test_attacks_succeed_from_the_least_radius_on(request, task, label, least):
    model, radii = request.getfixturevalue(task), [0.95 * least, 1.05 * least]
    # A value can leave its band upward or downward, and the random start decides which is tried.
    attack = partial(jp.apgd, labels=label, eps=radii, steps=10, restarts=4)
    for form in (attack, jax.jit(attack)):
        assert form(model, IMAGE.repeat(2, 0)).success.tolist() == [False, True]
    if label is not None:
        curve = jp.robustness(model, IMAGE, label, eps=radii, steps=10)
        assert curve.accuracy.tolist() == [1, 0] and curve.clean_accuracy == 1


def test_a_label_is_switched_on_and_the_others_are_left_free(multilabel):
    found = jp.fool(multilabel, IMAGE, "blue", eps=0.1)
    probabilities = LABELS(channels_first(found.adversarial)).detach().numpy()
    assert found.success[0] and probabilities[0, 2] >= 0.9
    assert found.predictions.tolist() == (probabilities > 0.5).tolist()


@pytest.mark.parametrize(("task", "target"), [("multilabel", "blue"), ("regression", 1300.0)])
@pytest.mark.slow
def test_a_patch_reaches_a_label_or_a_value_and_is_saved_with_it(request, task, target, tmp_path):
    model, black = request.getfixturevalue(task), np.zeros((2, *SHAPE), np.float32)
    jp.save_patch(jp.train_patch(model, black, target, size=8, steps=60), tmp_path / "patch.png")
    trial = jp.try_patch(model, black, jp.load_patch(tmp_path / "patch.png"))
    assert trial.success.all() and not model.head().agrees(model(black), trial.predictions).any()
    defence = jp.remove_patch(model, trial.patched, threshold=0)
    assert defence.predictions.shape == trial.predictions.shape
    assert_close(jp.defended(model, threshold=0)(trial.patched), defence.logits)


def test_a_regression_is_attacked_only_with_a_tolerance(regression):
    with pytest.raises(ValueError, match="`tolerance` beside `task`"):
        jp.pgd(regression.with_task("regression"), IMAGE)


@pytest.mark.parametrize("task", TASKS)
def test_the_head_is_saved(request, task, tmp_path):
    model = request.getfixturevalue(task)
    jp.save_model(model, tmp_path / "model")
    loaded = jp.load_model(tmp_path / "model")
    assert loaded.head() == model.head() and loaded.head().task == task
    assert_close(loaded(IMAGE), model(IMAGE))


def test_a_regression_keeps_its_final_sigmoid():
    model = tb.convert(LABELS, SHAPE, task="regression")
    assert_close(model(IMAGE), LABELS(channels_first(IMAGE)).detach())
    assert tb.compare(LABELS, model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.with_task("binary"), "one output, and the model has 3"),
        (lambda m: m.with_task("multi-label"), "task is one of"),
        (lambda m: m.with_task("softmax", 1), "tolerance is for"),
        (lambda m: jp.pgd(m, IMAGE, [[1, 0]]), r"shape \(1, 2\), not \(1, 3\)"),
        (lambda m: jp.pgd(m, IMAGE, [[0.5, 0, 1]]), "1 for on"),
        (lambda m: jp.pgd(m.with_task("regression", 1), IMAGE, "red"), "finite numbers"),
    ],
)
def test_mistakes_are_named(multilabel, call, message):
    with pytest.raises(ValueError, match=message):
        call(multilabel)


@given(
    seed=st.integers(0, 10**6),
    head=st.sampled_from([Head(), Binary(), Multilabel(), Regression(1.0)]),
)
def test_the_margin_is_positive_exactly_where_the_label_holds(seed, head):
    logits, other = random_array(2, 2 if head.task == "binary" else 3, seed=seed)
    for label in (head.predict(logits), head.predict(other)):
        margin = head.label_margin(jax.numpy.asarray(logits), label)
        assert (margin > 0) == head.agrees(logits, label)
        assert head.label_log_odds(jax.numpy.asarray(logits), label) <= margin + 1e-6


@pytest.mark.parametrize("explain", [jp.wavelet_mask, jp.shearlet_mask])
@pytest.mark.parametrize(("task", "target"), [("binary", None), ("multilabel", "green")])
@pytest.mark.slow
def test_masks_on_coefficients_keep_the_outputs_own_evidence(request, explain, task, target):
    kept = np.asarray(explain(request.getfixturevalue(task), IMAGE, target).perturbed[0])
    assert kept[GREEN, 1].mean() > 2 * kept[RED, 0].mean() + 0.2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        jp.GaussianNoise(0.01),
        lambda model: jp.transformed(model, lambda x: np.round(8 * np.asarray(x)) / 8),
    ],
)
@pytest.mark.parametrize("explain", [jp.grad_cam, partial(jp.meaningful_perturbation, guide=0.95)])
@pytest.mark.slow
def test_grad_cam_and_the_guided_mask_work_behind_a_defence(binary, wrap, explain):
    saliency = np.asarray(explain(wrap(binary), IMAGE).saliency[0])
    assert saliency[GREEN].mean() > 2 * saliency[RED].mean() + 0.2
