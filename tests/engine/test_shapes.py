"""The public bases of methods and defences, against the maths of a linear model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxperturb as jp
from tests.helpers import assert_close, linear_model, random_array

SHAPE = (4, 5, 3)
WEIGHTS = random_array(60, 2)
MODEL = linear_model(SHAPE, 2, WEIGHTS)
IMAGES = 0.4 + 0.2 * np.random.default_rng(0).random((7, *SHAPE), np.float32)
# The least L∞ distance to the decision boundary.
LEADS = np.abs((IMAGES.reshape(7, -1) - 0.5) @ (WEIGHTS[:, 0] - WEIGHTS[:, 1]))
LEAST = LEADS / np.abs(WEIGHTS[:, 0] - WEIGHTS[:, 1]).sum()


@jp.pytree
class PathIntegral(jp.VariantMethod):
    nodes: float = 1.0
    needs_gradient = True

    def variant(self, task, number, key):
        return task.image * (number + 0.5) / self.nodes

    def contribution(self, task, variant):
        return variant.gradient * task.image / self.nodes


@pytest.mark.parametrize(("count", "nodes"), [(1, 67), (7, 5)])
def test_signed_attributions_sum_to_the_change_of_a_quadratic_model(count, nodes):
    model = jp.Classifier(lambda x: x.reshape(len(x), -1) ** 2 @ WEIGHTS, input_shape=SHAPE)
    images = IMAGES[:count]
    maps = PathIntegral(nodes).sum(model, images, 1, variants=nodes)
    assert_close(maps, images**2 * WEIGHTS[:, 1].reshape(1, *SHAPE))
    assert (jp.Explanation.from_maps(model, images, maps, 1).attribution < 0).any()


@jp.pytree
class NoiseSum(jp.VariantMethod):
    def variant(self, task, number, key):
        return jax.random.uniform(key, task.image.shape)

    def contribution(self, task, variant):
        return {"pixels": variant.image, "count": 1}


def test_an_images_variants_are_its_own_in_any_batch():
    together = NoiseSum().sum(MODEL, IMAGES, variants=101)
    alone = NoiseSum().sum(MODEL, IMAGES[4:5], variants=101, ids=[4])
    assert together["count"].tolist() == [101] * 7
    assert_close(alone["pixels"][0], together["pixels"][4])
    assert np.std(together["pixels"]) == pytest.approx(np.sqrt(101 / 12), rel=0.15)


@jp.pytree
class RandomSearch(jp.AttackMethod):
    """Flips a few pixels of the best corner of the ball so far."""

    needs_gradient = False

    def start_memory(self, x, task):
        return x, jnp.float32(-np.inf)

    def move(self, x, memory, task, step):
        best, best_gain = memory
        best = jnp.where(step.gain > best_gain, x, best)
        side = jnp.where(best > task.image, 1, -1)
        flips = jax.random.bernoulli(step.key, 0.05, x.shape)
        return task.image + jnp.where(flips, -side, side), (best, jnp.maximum(step.gain, best_gain))


def test_an_attack_without_gradients_works_on_a_model_that_has_none():
    def in_numpy(x):
        return (np.asarray(x).reshape(len(x), -1) - 0.5) @ WEIGHTS

    def black_box(x):
        return jax.pure_callback(in_numpy, jax.ShapeDtypeStruct((len(x), 2), jnp.float32), x)

    model = jp.Classifier(black_box, input_shape=SHAPE)
    eps = np.where(np.arange(7) % 2, 0.9 * LEAST, 2 * LEAST + 0.001)
    result = RandomSearch(steps=400).attack(model, IMAGES, eps=eps)
    assert result.success.tolist() == (eps > LEAST).tolist()
    assert (result.distance <= eps + 1e-6).all() and not result.zero_gradient.any()


@jp.pytree
class Bisection(jp.LeastDistanceAttack):
    def start_memory(self, x, task):
        return jnp.float32(0.1)

    def move(self, x, size, task, step):
        outward = jnp.where(step.margin > self.margin, -size, size)
        return x + outward * self.ball.direction(step.ascent), size / 2


def test_a_least_distance_attack_finds_the_boundary_and_gives_a_whole_curve():
    result = Bisection(steps=20, margin=1e-4).attack(MODEL, IMAGES)
    assert result.success.all()
    np.testing.assert_allclose(result.distance, LEAST, atol=2e-5)

    calls, radii = [], np.quantile(LEAST, [0.25, 0.6, 0.9])

    def counted(model, images, labels):
        calls.append(len(images))
        return Bisection(steps=20, margin=1e-4).attack(model, images, labels)

    curve = jp.robustness(MODEL, IMAGES, MODEL(IMAGES).argmax(1), eps=radii, attack=counted)
    np.testing.assert_array_equal(curve.robust, radii[:, None] < LEAST)
    assert calls == [7]


@jp.pytree
class Countdown(jp.SearchMethod):
    needs_gradient = False

    def begin(self, model, task, key):
        return jp.State(task, jnp.float32(0), ())

    def perturb(self, params, task, noise):
        return task.image

    def sample_loss(self, logits, task):
        return logits[0], {}

    def update(self, state, gradient, terms):
        return jp.State(state.task, state.params + 1, ()), terms

    def is_done(self, state):
        return state.params >= state.task.data


def test_a_search_stops_each_image_by_itself_or_at_the_limit():
    wanted = np.array([3, 9, 1, 50, 4, 2, 7])
    taken = Countdown().search(MODEL, IMAGES, steps=8, data=wanted, chunk_size=1)
    assert taken.tolist() == np.minimum(wanted, 8).tolist()


@jp.pytree
class Dimming(jp.Defender):
    contrast: float = 0.5

    def apply(self, model, images, key):
        return model.apply(0.5 + self.contrast * (images - 0.5), key)


@jp.pytree
class Noisy(jp.Defender):
    is_random = True

    def apply(self, model, images, key):
        return model.apply(images + 0.01 * jax.random.normal(key, images.shape), key)


def test_a_defence_is_a_function_from_classifier_to_classifier(model, images):
    defended = Dimming()(model)
    assert_close(defended(images), model(0.25 + images / 2))
    assert defended.class_names == model.class_names
    # The model inside still takes its fast kernels.
    assert defended.frozen().weights.model.weights is model.frozen().weights

    binary = Dimming()(linear_model(SHAPE, 1))
    assert binary.head().task == "binary" and binary(IMAGES).shape == (7, 2)


def test_random_defences_stack_and_are_attacked_through():
    defended = Noisy()(Dimming()(MODEL))
    assert defended.stochastic and (defended(IMAGES, key=1) != defended(IMAGES, key=2)).all()
    labels = MODEL(IMAGES).argmax(1)
    assert jp.pgd(defended, IMAGES, labels, eps=0.1, steps=3, noise_samples=2).success.all()
