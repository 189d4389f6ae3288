"""Training a converted module, beside PyTorch. An epoch is one batch, so its order is no matter."""

import copy
import pickle
import random
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, kl_divergence
from torch.nn import functional
from torchvision.ops import StochasticDepth

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.model.heads import Multilabel
from jaxperturb.training.adversary import adversarial_examples
from jaxperturb.training.epochs import Epochs
from jaxperturb.training.losses import divergence
from jaxperturb.training.step import _adversarial_examples
from tests.helpers import assert_close
from tests.training.modules import SHAPE, Unusual, mobilenet, resnet, train_in_pytorch, vit

pytestmark = pytest.mark.float32

TINY = 2, 2, 1


def _data(shape=TINY, classes=3, count=8):
    generator = np.random.default_rng(0)
    images = generator.integers(0, 256, (count, *shape), np.uint8)
    return jp.Dataset(images, np.arange(count) % classes)


def _mlp(*middle, outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, outputs))


def _assert_same_state(model, module, tolerance=2e-4):
    ours, theirs = tb.state_dict(model), module.state_dict()
    assert list(ours) == list(theirs)
    torch.testing.assert_close(ours, dict(theirs), atol=tolerance, rtol=10 * tolerance)


@pytest.mark.parametrize("build", [resnet, mobilenet, vit, Unusual])
def test_steps_match_pytorchs_and_the_weights_go_back(build):
    torch.manual_seed(0)
    module, data = build().eval(), _data(SHAPE)
    model = tb.convert(module, SHAPE, mean=0.5, std=0.25)
    _assert_same_state(model, module, 0)
    untouched = copy.deepcopy(module.state_dict())
    recipe = jp.Recipe(3, 8, lr=0.003, weight_decay=0.1)
    *_, training = jp.train(model, data, data, recipe)
    torch.testing.assert_close(module.state_dict(), untouched, rtol=0, atol=0)
    assert not any(layer.training for layer in module.modules())

    batch = tb.to_batch(data.images, model)
    optimizer = torch.optim.SGD(module.parameters(), 0.003, 0.9, weight_decay=0.1)
    losses = train_in_pytorch(module, optimizer, batch, torch.tensor(data.labels), 3)
    assert [row.train_loss for row in training.log] == pytest.approx(losses, rel=2e-3)
    _assert_same_state(training.model, module)
    # The change is compared too, since a tolerance on the weights could hide a small gradient.
    for key, ours in tb.state_dict(training.model).items():
        change = module.state_dict()[key] - untouched[key]
        assert (ours - untouched[key] - change).abs().max() <= 0.03 * change.abs().max() + 1e-6, key

    module.load_state_dict(tb.state_dict(training.model))
    assert_close(training.model(data.images), module.eval()(batch).detach(), 1e-4)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("adamw", lambda weights: torch.optim.AdamW(weights, 0.01, weight_decay=0.1)),
        ("adam", lambda weights: torch.optim.Adam(weights, 0.01, weight_decay=0.1)),
        (optax.adamax, lambda weights: torch.optim.Adamax(weights, 0.01)),
        (optax.sgd(0.3), lambda weights: torch.optim.SGD(weights, 0.3)),
    ],
)
def test_an_optimiser_of_optax_takes_pytorchs_steps(ours, theirs):
    module, data = _mlp(), _data()
    recipe = jp.Recipe(4, 8, weight_decay=0.1, optimizer=ours)
    *_, training = jp.train(tb.convert(module, TINY), data, data, recipe)
    batch, labels = tb.to_batch(data.images), torch.tensor(data.labels)
    train_in_pytorch(module, theirs(module.parameters()), batch, labels, 4)
    _assert_same_state(training.model, module, 1e-5)


@pytest.mark.parametrize("task", ["binary", "multilabel"])
def test_other_heads_get_binary_cross_entropy(task):
    outputs = 1 if task == "binary" else 3
    module, data = _mlp(outputs=outputs), _data(classes=2)
    rows = np.random.default_rng(1).integers(0, 2, (8, outputs))
    data = data._replace(labels=rows[:, 0] if task == "binary" else rows)
    model = tb.convert(nn.Sequential(module, nn.Sigmoid()), TINY)
    *_, training = jp.train(model, data, data, jp.Recipe(3, 8, lr=0.5, weight_decay=0))
    optimizer = torch.optim.SGD(module.parameters(), 0.5, 0.9)
    batch, loss = tb.to_batch(data.images), functional.binary_cross_entropy_with_logits
    train_in_pytorch(module, optimizer, batch, torch.tensor(rows).float(), 3, loss)
    _assert_same_state(training.model, nn.Sequential(module), 1e-5)
    is_right = ((module(batch) > 0).numpy() == rows).all(1)
    assert training.log[-1].valid_accuracy == 100 * is_right.mean()
    assert training.model.head().task == task


def test_the_divergence_of_separate_labels_is_the_mean_of_their_own():
    clean, perturbed = torch.randn(2, 5, 3)
    expected = kl_divergence(Bernoulli(logits=clean), Bernoulli(logits=perturbed)).mean(1)
    assert_close(divergence(Multilabel(), clean.numpy(), perturbed.numpy()), expected)


class _Attention(nn.Module):
    def forward(self, x):
        """Each output is one weight of an even attention, which is 1/6 without dropout."""
        zeros, values = 0 * x[:, None, :1, None], torch.eye(6)[None, None]
        keys = torch.zeros(1, 1, 6, 1)
        rate = 0.25 * self.training
        return 6 * functional.scaled_dot_product_attention(zeros, keys, values, None, rate)[:, 0, 0]


@pytest.mark.parametrize(
    ("layer", "drops_rows"),
    [(nn.Dropout(0.25), False), (StochasticDepth(0.25, "row"), True), (_Attention(), False)],
)
def test_train_mode_drops_what_pytorch_drops(layer, drops_rows):
    first = nn.Linear(4, 6)
    first.load_state_dict({"weight": torch.zeros(6, 4), "bias": torch.ones(6)})
    model = tb.convert(nn.Sequential(nn.Flatten(), first, layer).eval(), TINY)
    training = jp.Training.start(model)
    images = np.zeros((4000, *TINY), np.float32)
    forward = jax.jit(training.network.modes.training)
    outputs = np.asarray(forward(training.weights, images, jax.random.key(0)))
    assert_close(np.unique(outputs.round(4)), [0, 4 / 3], 1e-3)
    assert (outputs == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert (outputs.std(1) == 0).all() == drops_rows
    assert_close(training.model(images[:2]), np.ones((2, 6)))


@pytest.mark.parametrize("trades", [0, 6])
def test_an_adversarial_step_is_pytorchs_on_the_same_examples(trades):
    module, data = _mlp(nn.BatchNorm1d(6)), _data(count=4)
    recipe = jp.Recipe(1, 4, 0.1, weight_decay=0, adversarial=True, trades=trades, seed=0)
    recipe = replace(recipe, adversarial_eps=0.4, adversarial_steps=5, adversarial_warmup=2)
    start = jp.Training.start(tb.convert(module, TINY))
    (training,) = jp.train(start, data, data, recipe)

    data = data.take(np.random.default_rng([0, 0]).permutation(4))
    _, key, _ = jax.random.split(jax.random.fold_in(jax.random.key(0), 0), 3)
    step, pixels = Epochs(start, data, recipe).step_settings(0), np.float32(data.images / 255)
    examples = jax.jit(_adversarial_examples)(step, start.state, pixels, data.labels, key)
    assert np.abs(examples - pixels).max() == pytest.approx(0.2, abs=1e-6)  # half warmed up

    attacked = tb.to_batch(np.asarray(examples))

    def loss(logits, labels):
        total = functional.cross_entropy(logits, labels)
        if not trades:
            return total
        perturbed = module(attacked).log_softmax(1)
        return total + 6 * functional.kl_div(perturbed, logits.softmax(1), reduction="batchmean")

    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    batch = tb.to_batch(pixels) if trades else attacked
    train_in_pytorch(module, optimizer, batch, torch.tensor(data.labels), 1, loss)
    _assert_same_state(training.model, module, 1e-5)


@pytest.mark.parametrize("trades", [False, True])
def test_the_adversary_finds_a_linear_models_worst_corner(trades):
    direction = np.array([1.0, -2, 3, -4], np.float32)
    model = jp.Classifier(lambda x: x.reshape(-1, 4) @ direction[:, None], input_shape=TINY)
    pixels, labels = np.full((6, *TINY), 0.5, np.float32), np.arange(6) % 2
    keys = jax.random.split(jax.random.key(0), 6)
    found = adversarial_examples(model, pixels, labels, keys, 0.1, steps=8, trades=trades)
    moves = np.asarray(found - pixels).reshape(6, 4) / (0.1 * np.sign(direction))
    # TRADES may leave the prediction in either direction.
    assert_close(moves, np.tile(np.sign(moves[:, :1]) if trades else 1 - 2 * labels[:, None], 4))


def test_a_resumed_training_has_the_same_bits_and_finds_its_best_epoch(tmp_path):
    module, data = _mlp(nn.BatchNorm1d(6), nn.Dropout()), _data(count=24)
    valid = data._replace(labels=(data.labels + 1) % 3)  # so that training makes it worse
    model = tb.convert(module, TINY, class_names=list("abc"))
    optimizer = optax.chain(optax.add_noise(1e-6, 0.5, key=jax.random.key(0)), optax.adam(0.05))
    recipe = jp.Recipe(12, 8, optimizer=optimizer, trades=1, adversarial_steps=2)
    *_, whole = jp.train(model, data, valid, recipe)
    accuracies = whole.robust_accuracies
    best_epoch = 12 - int(np.argmax(accuracies[::-1]))
    assert whole.best.epochs == best_epoch < 11 and whole.best_accuracy == max(accuracies)

    tb.train_in_folder(model, data, valid, replace(recipe, epochs=11), tmp_path / "run")
    resumed = tb.train_in_folder(model, data, valid, recipe, tmp_path / "run", resume=True)
    for ours, expected in (resumed, whole), (resumed.best, whole.best):
        states = tb.state_dict(ours.model), tb.state_dict(expected.model)
        torch.testing.assert_close(*states, rtol=0, atol=0)

    best = tmp_path / "run/model_best.pth.tar"
    module.load_state_dict(torch.load(best)["state_dict"])
    loaded = tb.load(best)
    assert loaded.class_names == ("a", "b", "c")
    assert_close(loaded(data.images), module.eval()(tb.to_batch(data.images)).detach())
    last, _ = tb.load_checkpoint(tmp_path / "run/checkpoint.pth.tar")
    with pytest.raises(ValueError, match="model_best"):
        _ = last.best
    with pytest.raises(ValueError, match="another `optimizer`"):
        jp.train(last, data, valid, jp.Recipe(13))
    with pytest.raises(ValueError, match="another network"):
        other = tb.convert(_mlp(), TINY)
        tb.train_in_folder(other, data, valid, recipe, tmp_path / "run", resume=True)


def test_the_state_dict_follows_the_models_weights_and_not_the_modules():
    module = nn.DataParallel(_mlp(nn.LayerNorm(6)))
    model, expected = tb.convert(module, TINY), copy.deepcopy(module.state_dict())
    nn.init.zeros_(module.module[1].weight)
    doubled = tb.state_dict(jax.tree.map(lambda weight: 2 * weight, model))
    torch.testing.assert_close(doubled, {k: 2 * v.cpu() for k, v in expected.items()})
    assert pickle.loads(pickle.dumps(model)).origin is None

    normalised = tb.convert(_mlp(nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))), TINY)
    with pytest.raises(ValueError, match="computes them from others"):
        tb.state_dict(jax.tree.map(lambda weight: 2 * weight, normalised))


def test_a_layer_that_is_unfrozen_between_trainings_is_trained():
    module = _mlp()
    model = tb.convert(module, TINY)
    for is_trained in (False, True):
        module[1].requires_grad_(is_trained)
        assert ("1.weight" in jp.Training.start(model).momentum) == is_trained


class _InTraining(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x) if self.training else x


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (_InTraining(lambda x: x - x.mean(0)), "affect each other"),
        (_InTraining(lambda x: x * random.random()), "would freeze"),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), "as it runs"),
    ],
)
def test_a_train_mode_that_a_trace_would_miss_is_refused(layer, message):
    model = tb.convert(_mlp(layer), TINY)
    with pytest.raises(tb.ConversionError, match=message):
        jp.Training.start(model)


def test_what_cannot_be_trained_is_named(tmp_path):
    model, data = tb.convert(_mlp(), TINY), _data()
    jp.save_model(model, tmp_path / "net.safetensors")
    mistakes = {
        "convert the PyTorch module again": jp.load_model(tmp_path / "net.safetensors"),
        "is a regression": model.with_task("regression"),
        "a row of 3 values": model.with_task("multilabel"),
        "requires a gradient": tb.convert(_mlp().requires_grad_(False), TINY),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            jp.train(mistake, data, data)
    with pytest.raises(ValueError, match="not 'adamm'"):
        jp.train(model, data, data, jp.Recipe(optimizer="adamm"))
