"""A card's chunks, loops and memory."""

import jax
import numpy as np
import pytest

import jaxperturb as jp
from jaxperturb.engine import fixed_steps
from jaxperturb.ops.backend import default_device
from jaxperturb.runtime import compilation, devices
from jaxperturb.runtime.devices import MEGABYTE, Footprint
from jaxperturb.runtime.schedule import plan
from tests.helpers import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_card")]

RESNET_18 = Footprint(weights=45 * MEGABYTE, activations=32 * MEGABYTE, held=72 * MEGABYTE)
IMAGES = np.random.default_rng(0).random((200, 20, 24, 3), np.float32)
CALLS = {
    "grad_cam": lambda model: jp.grad_cam(model, IMAGES).saliency,
    "pgd": lambda model: jp.pgd(model, IMAGES, eps=0.3, norm="l2", steps=3).distance,
    "pixel_mask": lambda model: jp.pixel_mask(model, IMAGES, steps=1).history["loss"],
    "scores": lambda model: jp.score_maps(model, IMAGES, IMAGES[..., 0], steps=1).insertion,
}


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(devices, "_MAX_GPU_CHUNK", 4096)
    monkeypatch.setattr(devices, "memory_of", lambda device: 60_000 * MEGABYTE)


@pytest.mark.parametrize("samples", [1, 16, 65])
def test_at_most_three_programs_serve_any_count(h100, samples):
    capacity = devices.capacity(default_device(), RESNET_18)
    shapes = {plan(count, samples, capacity)[:2] for count in range(1, 1200, 7)}
    assert len(shapes) <= 3
    assert 128 <= max(chunk * group for chunk, group in shapes) <= 256


def test_each_of_eight_cards_gets_the_chunk_that_one_would(h100, monkeypatch):
    one = devices.capacity(default_device(), RESNET_18)
    monkeypatch.setattr(devices, "devices_beside", lambda device: [device] * 8)
    eight = devices.capacity(default_device(), RESNET_18)
    assert eight.lanes == 8
    assert plan(8 * 1024, 1, eight).chunk == plan(1024, 1, one).chunk == 256


@pytest.mark.float32
@pytest.mark.parametrize(("steps", "samples"), [(8, 1), (23, 1), (15, 37)])
def test_blocks_of_steps_end_where_single_steps_do(model, images, steps, samples, monkeypatch):
    options = {"steps": steps, "noise_samples": samples, "lr": 1e-3}
    in_blocks = jp.pixel_mask(model, images[:2], **options)
    monkeypatch.setattr(fixed_steps._Wave, "_loop_lengths", lambda *arguments: (None, 1))
    one_by_one = jp.pixel_mask(model, images[:2], **options)
    assert_close(in_blocks.history["loss"], one_by_one.history["loss"])
    assert_close(in_blocks.mask, one_by_one.mask, 2e-4)


def _failing(monkeypatch, is_too_much):
    """Make a program fail as XLA's do, if `is_too_much(rows, calls)`. Return the rows of each."""
    compile_for, seen = compilation.compile_for, []

    def compile_failing(function, *args, **static):
        program = compile_for(function, *args, **static)
        if function.__name__ not in ("_explain_chunk", "work", "advance", "_sum_chunk"):
            return program
        chunk = max(len(leaf) for leaf in jax.tree.leaves(args) if np.shape(leaf)[1:3] == (20, 24))
        rows = static.get("slots", chunk) * static.get("group", 1)

        def call(*arguments):
            seen.append(rows)
            if is_too_much(rows, len(seen)):
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory, wanted 9GiB.")
            return program(*arguments)

        return call

    monkeypatch.setattr(compilation, "compile_for", compile_failing)
    return seen


@pytest.mark.float32
@pytest.mark.parametrize("name", CALLS)
def test_a_card_that_runs_out_of_memory_goes_on_with_smaller_chunks(name, model, monkeypatch):
    expected = CALLS[name](model)
    seen = _failing(monkeypatch, lambda rows, calls: rows > 8 and calls > 2)
    assert_close(CALLS[name](model), expected, 1e-4)
    assert min(seen[:3]) > 8 >= max(seen[3:])
    seen.clear()
    CALLS[name](model)
    assert max(seen) <= 8  # it has learnt


def test_chunks_are_cut_to_the_compiled_programs_own_memory(model, monkeypatch):
    needs, memory_use = [], compilation._memory_use
    seen = _failing(monkeypatch, lambda rows, calls: False)
    expected = CALLS["grad_cam"](model)
    assert set(seen) == {16}

    def three_times_the_card(cache, call):
        compiled = call.compile()
        needs.append(memory_use(compiled))
        return compiled, 1.5 * devices.memory_of(default_device()) * needs[-1] / needs[0]

    monkeypatch.setattr(compilation._ProgramCache, "with_memory_use", three_times_the_card)
    seen.clear()
    assert_close(CALLS["grad_cam"](model), expected, 1e-4)
    assert set(seen) == {4}


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_where_no_chunk_fits_the_error_has_xlas_own_words(model, images, chunk_size, monkeypatch):
    seen = _failing(monkeypatch, lambda rows, calls: True)
    with pytest.raises(MemoryError, match=r"GPU is out of memory.*wanted 9GiB"):
        jp.pgd(model, images, chunk_size=chunk_size)
    assert seen[-1] == (chunk_size or 1)
