"""Projections and least distances, against linear programs and closed forms."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize

import jaxperturb as jp
from jaxperturb.attack.fab import move_onto_plane
from jaxperturb.attack.norms import NORMS
from jaxperturb.attack.square import pattern
from jaxperturb.ops.levels import is_among_largest
from tests.helpers import linear_model, random_array

SHAPE, SIZE = (5, 4, 3), 60
ORDERS = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}
seeds = st.integers(0, 2**32 - 1)
project_l1, onto_plane = jax.jit(NORMS["l1"].project), jax.jit(move_onto_plane, static_argnums=3)


def _pixels(random, *shape):
    """A third of them are black or white."""
    return random.uniform(-0.25, 1.25, shape).clip(0, 1).astype(np.float32)


def least_move(x, normal, rise, norm):
    """The least size of a move in [0, 1] with normal·move ≥ rise, by a general solver."""
    room, slopes = np.where(normal > 0, 1 - x, x).astype(float), np.abs(normal).astype(float)
    bounds = [(0, most) for most in room]
    if norm == "l0":
        return 1 + np.searchsorted(np.cumsum(np.sort(slopes * room)[::-1]), rise)
    if norm == "l1":
        return linprog(np.ones(len(x)), -slopes[None], [-rise], bounds=bounds).fun
    if norm == "linf":
        limits = np.block([[np.eye(len(x)), -np.ones((len(x), 1))], [-slopes, 0]])
        cost = np.eye(len(x) + 1)[-1]
        return linprog(cost, limits, [*np.zeros(len(x)), -rise], bounds=[*bounds, (0, 1)]).fun
    plane = {"type": "ineq", "fun": lambda move: slopes @ move - rise}
    return (
        minimize(lambda move: move @ move, room, bounds=bounds, constraints=plane, tol=1e-12).fun
        ** 0.5
    )


@given(seed=seeds, count=st.integers(0, 70))
def test_the_largest_are_those_of_a_stable_sort(seed, count):
    sizes = np.random.default_rng(seed).integers(0, 9, SIZE).astype(np.float32) * 1e-20
    expected = [index for index in np.argsort(-sizes, kind="stable")[:count] if sizes[index]]
    assert np.flatnonzero(jax.jit(is_among_largest)(sizes, count)).tolist() == sorted(expected)


@given(seed=seeds, eps=st.floats(0.01, 30))
def test_the_l1_projection_is_the_nearest_point_in_the_ball_and_the_box(seed, eps):
    random = np.random.default_rng(seed)
    image, x = _pixels(random, SIZE), random.normal(0.5, 1, SIZE).astype(np.float32)
    found = np.asarray(project_l1(x, image, np.float32(eps)))
    assert np.abs(found - image).sum() <= eps * (1 + 1e-5) and 0 <= found.min() <= found.max() <= 1
    # A point is the projection exactly if no allowed point lies further along x − found.
    pull = (x - found).astype(float)
    bounds = [(0, most) for most in np.where(pull > 0, 1 - image, image)]
    furthest = -linprog(-np.abs(pull), np.ones((1, SIZE)), [eps], bounds=bounds).fun
    assert furthest <= pull @ (found - image) + 1e-4


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@given(seed=seeds, fraction=st.floats(0.01, 0.9), sign=st.sampled_from([-1, 1]))
def test_fabs_move_is_the_shortest_onto_the_plane(norm, seed, fraction, sign):
    random = np.random.default_rng(seed)
    x, normal = _pixels(random, SIZE), random.standard_t(3, SIZE).astype(np.float32)
    rise = fraction * np.abs(normal) @ np.where(normal > 0, 1 - x, x)
    move = np.asarray(onto_plane(x, sign * 1e-20 * normal, np.float32(sign * 1e-20 * rise), norm))
    assert (x + move).min() >= -1e-6 and (x + move).max() <= 1 + 1e-6
    np.testing.assert_allclose(normal @ move, rise, rtol=1e-4)
    expected = least_move(x, normal, rise, norm)
    np.testing.assert_allclose(np.linalg.norm(move, ORDERS[norm]), expected, rtol=1e-3)


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("side", [2, 5, 9, 12])
def test_squares_pattern_is_autoattacks(norm, side):
    from pyautoattack.square import SquareAttack

    expected = SquareAttack(None, norm.capitalize(), eps=1, device="cpu").eta(side).numpy()
    steps = np.arange(side)
    found = pattern(steps[:, None, None], steps[None, :, None], side, ORDERS[norm], 12)[..., 0]
    assert min(np.abs(found - turned).max() for turned in (expected, expected.T)) < 1e-5


@pytest.mark.float32
@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.slow
def test_min_norm_finds_a_linear_models_least_distance(norm, scale):
    """With `scale` the images lie much nearer to the boundary, for the size of the gradient."""
    weights, images = random_array(SIZE, 2), _pixels(np.random.default_rng(0), 8, *SHAPE)
    flat, normal = images.reshape(8, -1), weights[:, 1] - weights[:, 0]
    gaps = np.linspace(3, 12, 8, dtype=np.float32) / scale
    model = linear_model(SHAPE, 2, 100 * weights)
    # Each image is moved along the normal until it has its gap.
    for _ in range(60):
        flat -= np.outer((flat - 0.5) @ normal + gaps, normal) / (normal @ normal)
        flat.clip(0, 1, out=flat)
    found = jp.min_norm(model, images, 0, norm=norm, chunk_size=8)
    expected = np.array(
        [least_move(x, normal, gap, norm) for x, gap in zip(flat, gaps, strict=True)]
    )
    assert found.success.all() and model(found.adversarial).argmax(1).all()
    sizes = np.linalg.norm(np.reshape(found.adversarial - images, (8, -1)), ORDERS[norm], axis=1)
    np.testing.assert_allclose(found.distance, sizes, rtol=1e-4)
    assert (sizes >= 0.999 * expected).all()
    assert (sizes <= (expected + 1 if norm == "l0" else 1.03 * expected)).all()


def test_one_run_gives_the_whole_curve_and_a_wrong_image_costs_nothing():
    model = linear_model(SHAPE, 5)
    images = np.random.default_rng(0).random((12, *SHAPE), np.float32)
    labels = np.array(model(images).argmax(1))
    labels[0] = (labels[0] + 1) % 5
    found, radii = jp.min_norm(model, images, labels, norm="l0"), [0, 1, 2, 60]
    assert (found.distance[0], found.steps[0]) == (0, 0)
    curve = jp.robustness(model, images, labels, eps=radii, norm="l0", attack="min-norm")
    assert curve.accuracy.tolist() == found.accuracy_at(radii).tolist()
    assert curve.accuracy[0] == 11 / 12 > curve.accuracy[2] and curve.accuracy[3] == 0
