from collections import namedtuple

import jax
import numpy as np
import pytest

import jaxperturb as jp
from jaxperturb.ops import noise
from jaxperturb.runtime import devices
from jaxperturb.runtime.compilation import compile_for
from jaxperturb.runtime.devices import MEGABYTE, Footprint, capacity
from jaxperturb.runtime.threads import usable_cores

Card = namedtuple("Card", "platform memory_stats")


def gpu(gigabytes):
    limit = {"bytes_limit": gigabytes * 1024 * MEGABYTE}
    return Card("gpu", lambda: limit)


@pytest.mark.parametrize("gigabytes", [2, 8, 24])
@pytest.mark.cpu
def test_a_gpu_chunk_fills_a_fair_part_of_the_card(gigabytes, monkeypatch):
    monkeypatch.setattr(devices, "devices_beside", lambda device: [device])
    footprint = Footprint(100 * MEGABYTE, 150 * MEGABYTE)
    estimate = capacity(gpu(gigabytes), footprint)
    assert estimate.lanes == 1
    assert 0.3 < estimate.batch * footprint.activations / (gigabytes * 1024 * MEGABYTE) <= 1.5
    assert estimate.program_bytes == gigabytes * 512 * MEGABYTE
    held = 2 * footprint.activations
    assert capacity(gpu(gigabytes), footprint._replace(held=held)).batch <= estimate.batch / 2


@pytest.mark.cpu
def test_a_cpu_has_a_lane_for_each_core_and_huge_images_go_one_by_one():
    estimate = capacity(jax.devices("cpu")[0], Footprint(MEGABYTE, 5000 * MEGABYTE))
    assert (estimate.lanes, estimate.batch) == (usable_cores(), 1)


def test_noise_is_the_same_on_any_number_of_devices(monkeypatch):
    draws = []
    for count in (1, 2):
        monkeypatch.setattr(jax, "device_count", lambda count=count: count)
        draws.append(jax.jit(lambda key: noise.uniform(key, (300, 301)))(jax.random.key(7)))
    np.testing.assert_array_equal(*draws)


def test_what_cannot_fit_in_memory_is_refused(model, images, monkeypatch):
    with pytest.raises(ValueError, match="One image in this model needs about 4,096"):
        capacity(jax.devices("cpu")[0], Footprint(0, 2**43))
    monkeypatch.setattr(devices, "memory_of", lambda device=None: 20 * MEGABYTE)
    with pytest.raises(ValueError, match=r"A history of 1,000,000 steps .* GB of memory"):
        jp.pixel_mask(model, images, steps=10**6)
    with pytest.raises(ValueError, match=r"A chunk of 65,536 images does not fit"):
        jp.pgd(model, images, chunk_size=2**16)
    with pytest.raises(ValueError, match="One step with these settings needs"):
        compile_for(jax.jit(lambda x: x[:, None] * x[None]), np.zeros(4096, np.float32))
