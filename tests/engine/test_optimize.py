import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxperturb as jp
from jaxperturb.engine import fixed_steps as loop
from jaxperturb.ops.backend import default_device
from jaxperturb.runtime import compilation as compiled
from jaxperturb.runtime.chunks import waves
from jaxperturb.runtime.compilation import compile_for
from jaxperturb.runtime.devices import Capacity
from jaxperturb.runtime.schedule import plan
from tests.helpers import assert_close, random_array

MATRIX = random_array(3, 4)
LINEAR = jp.Classifier(lambda matrix, x: x.mean((1, 2)) @ matrix, MATRIX)


def cpu_capacity(lanes, batch, overhead):
    return Capacity(default_device(), lanes, batch, overhead)


def start(task, key):
    return jnp.zeros(3)


def tint(colour, task, noise):
    return task.image + colour[None, None]


def logit(logits, task):
    return logits[task.target]


def bound(colour, task):
    return jnp.clip(colour, -task.data, task.data)


def descent(settings):
    return optax.sgd(settings["lr"])


def tinted(images, **options):
    options = {"settings": {"lr": 0.01}, "data": np.ones(len(images)), "steps": 3} | options
    return jp.optimize(LINEAR, images, start, tint, logit, bound, descent, **options)


@pytest.mark.float32
def test_a_users_method_follows_the_closed_form(images):
    targets, bounds = [0, 1, 2, 3, 0], np.array([9, 9, 9, 0.5, 0.1])
    result = tinted(images, targets=targets, data=bounds, steps=300)
    slopes = MATRIX.T[targets]
    assert_close(result.params, np.clip(-3 * slopes, -bounds[:, None], bounds[:, None]), 1e-4)
    first = (images[0].mean((0, 1)) @ MATRIX)[0]
    assert_close(
        result.history["loss"][0], first - np.arange(300) * 0.01 * (slopes[0] ** 2).sum(), 1e-4
    )


def test_targets_default_to_the_predictions_and_no_steps_is_the_start(images):
    result = tinted(images, steps=0)
    assert result.targets.tolist() == (images.mean((1, 2)) @ MATRIX).argmax(1).tolist()
    assert not result.params.any()
    assert result.history["loss"].shape == (5, 0)


def test_penalties_and_named_terms_reach_the_history(images):
    result = jp.optimize(
        LINEAR,
        images,
        lambda task, key: 1.0,
        lambda gain, task, noise: task.image,
        lambda logits, task: (jnp.float32(2), {"top": logits.argmax()}),
        None,
        optax.sgd(0.25),
        penalty=lambda gain, task: (gain**2, {"gain": gain}),
        steps=3,
    )
    assert result.history["gain"][0].tolist() == [1, 0.5, 0.25]
    assert result.history["loss"][0].tolist() == [3, 2.25, 2.0625]
    assert result.history["top"][:, 0].tolist() == result.targets.tolist()


def test_progress_counts_every_step_in_the_callers_thread(images):
    calls = []
    tinted(
        images,
        steps=200,
        chunk_size=2,
        progress=lambda *c: calls.append((*c, threading.get_ident())),
    )
    done, totals, threads = zip(*calls, strict=True)
    assert list(done) == sorted(set(done))
    assert {done[-1], *totals} == {1000}
    assert set(threads) == {threading.get_ident()}


def test_an_interrupt_stops_the_run(images):
    def interrupt(done, total):
        raise KeyboardInterrupt

    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        tinted(images, steps=loop.MAX_STEPS, progress=interrupt)
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps is a whole number"),
        ({"steps": 10**9}, "steps is a whole number"),
        ({"samples": 0}, "samples is a whole number"),
        ({"targets": 4}, "out of range"),
        ({"ids": [1, 2]}, "there are 5 images"),
        ({"ids": -np.ones(5, int)}, "ids are whole numbers"),
        ({"data": np.ones(2)}, "there are 5 images"),
        ({"key": 0.5}, "random key"),
    ],
)
def test_bad_arguments_are_named(images, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tinted(images, **options)


def test_a_driver_under_jit_points_to_the_pure_level(images):
    with pytest.raises(TypeError, match="init and step"):
        jax.jit(tinted)(images)


@pytest.mark.parametrize(
    "room",
    [
        cpu_capacity(1, 64, 4.0),
        cpu_capacity(2, 4, 0.1),
        cpu_capacity(3, 2, 0.0),
        cpu_capacity(16, 1, 0.0),
    ],
)
def test_an_image_does_not_depend_on_chunks_lanes_or_batch_mates(model, images, room, monkeypatch):
    options = {"steps": 2, "noise_samples": 5, "mask_init": 0.5, "lr": 1e-3, "key": 7}
    alone = jp.pixel_mask(model, images[3:4], ids=[3], **options)
    monkeypatch.setattr(jp.Classifier, "capacity", lambda self, shape, copies=0: room)
    together = jp.pixel_mask(model, images, **options)
    assert_close(together.history["distortion"][3], alone.history["distortion"][0])
    assert_close(together.mask[3], alone.mask[0], 1e-4)


def test_the_seed_and_the_id_choose_the_noise(model, images):
    def losses(key, ids):
        twins = images[[0, 0]]
        return jp.pixel_mask(model, twins, key=key, ids=ids, steps=2, mask_init=0.5).history["loss"]

    first = losses(1, [5, 6])
    assert (first[0] != first[1]).all()
    assert (losses(jax.random.key(1), [6, 5])[::-1] == first).all()
    assert (losses(jax.random.PRNGKey(1), [5, 6]) == first).all()
    assert (losses(2, [5, 6]) != first).all()


@pytest.mark.parametrize("explain", [jp.pixel_mask, jp.meaningful_perturbation])
def test_numbers_and_weights_change_without_recompiling(model, images, explain, compilations):
    jax.clear_caches()
    explain(model, images, steps=24)  # a GPU has a second program for short, odd counts
    assert compilations
    compilations.clear()
    other = jax.tree.map(lambda weight: np.asarray(weight) * 2, model)
    explain(other, images, steps=23, lr=1, l1=np.float64(0.3), tv=jax.device_put(np.float32(2)))
    explain(model, images, [1, 2, 3, 4, 5], steps=150, key=9, beta2=0.5, mask_init=0.5)
    assert compilations == []


def test_any_number_of_images_uses_a_few_programs(compilations):
    jax.clear_caches()
    for count in [*range(1, 40), 127, 300]:
        tinted(np.zeros((count, 4, 4, 3), np.float32), steps=1)
    assert 1 <= sum("advance" in name for name in compilations) <= 9
    assert len(compilations) <= 50


@pytest.mark.cpu
def test_working_memory_does_not_grow_with_steps_or_samples(model, images, monkeypatch):
    needs = []

    def recording(*args, **static):
        program = compile_for(*args, **static)
        memory = program.memory_analysis()
        needs.append(
            memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
        )
        return program

    monkeypatch.setattr(compiled, "compile_for", recording)
    monkeypatch.setattr(
        jp.Classifier, "capacity", lambda self, shape, copies=0: cpu_capacity(2, 4, 1.0)
    )
    for steps, samples in [(8, 8), (500, 8), (8, 800)]:
        jp.pixel_mask(model, images[:1], steps=steps, noise_samples=samples)
    first, second, third = np.array_split(needs, 3)  # each run's programs
    assert first.tolist() == second.tolist() == third.tolist()


@given(
    count=st.integers(1, 500),
    samples=st.integers(1, 100),
    lanes=st.integers(1, 64),
    batch=st.sampled_from([1, 4, 64]),
)
def test_a_schedule_covers_every_image_and_sample_once(count, samples, lanes, batch):
    schedule = plan(count, samples, cpu_capacity(lanes, batch, 1.0))
    assert schedule.chunk * schedule.group <= batch
    planned = list(waves(np.arange(count), 0, schedule))
    covered = [np.concatenate(wave)[:rows] for wave, rows in planned]
    assert np.concatenate(covered).tolist() == list(range(count))
    for wave, _ in planned:
        shares = schedule.sample_ranges(len(wave))
        assert len(wave) * len(shares) <= lanes
        assert [s for share in shares for s in range(*share)] == list(range(samples))


@pytest.mark.cpu
def test_one_images_samples_go_to_every_core():
    assert plan(1, 16, cpu_capacity(4, 4, 1.0)).sample_ranges(1) == [
        (0, 4),
        (4, 8),
        (8, 12),
        (12, 16),
    ]
