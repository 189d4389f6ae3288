"""What travels between the host and a card, and when."""

import jax
import numpy as np
import pytest

import jaxperturb as jp
from benchmarks.gpu.emulation import counting_traffic
from jaxperturb.ops.backend import default_device
from jaxperturb.runtime import compilation, transfers
from tests.helpers import linear_model

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("small_card")]

LEVELS = np.random.default_rng(0).integers(0, 256, (21, 20, 24, 3), np.uint8)
CALLS = {
    "logits": lambda model, images: model(images),
    "grad_cam": lambda model, images: jp.grad_cam(model, images).perturbed,
    "pgd": lambda model, images: jp.pgd(model, images, eps=[0, 0.1, 0.01] * 7).adversarial,
    "curve": lambda model, images: jp.robustness(model, images, 0, attack="pgd").adversarial,
    "pixel_mask": lambda model, images: jp.pixel_mask(model, images, steps=2).perturbed,
}


@pytest.mark.parametrize("name", CALLS)
def test_bytes_travel_as_bytes_and_give_the_results_of_floats(name, model):
    results, sent = [], []
    for images in (LEVELS, LEVELS / np.float32(255)):
        with counting_traffic() as traffic:
            results.append(CALLS[name](model, images))
        sent.append(traffic.up)
    np.testing.assert_array_equal(*results)
    assert sent[0] < 0.6 * sent[1]


def test_a_users_own_bytes_stay_bytes(model):
    @jp.pytree
    class Echo(jp.VariantMethod):
        def variant(self, task, number, key):
            return task.image

        def contribution(self, task, variant):
            return {"data": task.data.max(), "image": task.image.max()}

    found = Echo().sum(model, LEVELS[:1], variants=1, data=LEVELS[:1])
    assert (found["data"].tolist(), found["image"].tolist()) == ([255], [1.0])


def test_an_attack_sends_each_image_twice_and_fetches_it_once():
    """Once to be classified, and once to be attacked. It is judged where it lies."""
    images = np.random.default_rng(0).random((160, 32, 32, 3), np.float32)
    with counting_traffic() as traffic:
        assert jp.pgd(linear_model((32, 32, 3), 4), images, eps=0.1).success.all()
    assert 2 <= traffic.up / images.nbytes < 2.1
    assert 1 <= traffic.down / images.nbytes < 1.25


@pytest.mark.parametrize(("count", "rows_moved"), [(1, 2), (5, 6), (14, 14), (15, 16)])
def test_the_padding_of_a_large_chunk_stays_on_the_card(count, rows_moved):
    chunk = np.random.default_rng(0).random((16, 2**16), np.float32)
    with counting_traffic() as traffic:
        rows = transfers.Download(jax.device_put(chunk), count, default_device()).wait()
    np.testing.assert_array_equal(rows, chunk[:count])
    assert traffic.down == chunk[:rows_moved].nbytes


def test_the_next_chunk_is_sent_before_this_one_runs_and_runs_before_this_one_is_fetched(
    model, monkeypatch
):
    events = []

    def noting(event, function):
        return lambda *args: events.append(event) or function(*args)

    compile_for = compilation.compile_for
    monkeypatch.setattr(
        compilation, "compile_for", lambda *args, **more: noting("run", compile_for(*args, **more))
    )
    monkeypatch.setattr(transfers, "upload", noting("send", transfers.upload))
    monkeypatch.setattr(transfers.Download, "wait", noting("fetch", transfers.Download.wait))
    model(np.zeros((48, 20, 24, 3), np.float32))
    assert " ".join(events) == "send send run send run fetch run fetch fetch"


def test_results_lie_in_the_hosts_memory(model, images):
    for array in jax.tree.leaves((jp.grad_cam(model, images), jp.pgd(model, images, steps=1))):
        assert isinstance(array, np.ndarray) or {d.platform for d in array.devices()} == {"cpu"}


def test_results_stay_numpy_arrays_without_a_cpu_backend(model, images, monkeypatch):
    local_devices = jax.local_devices

    def without_cpu(*, backend=None):
        if isinstance(backend, str):
            raise RuntimeError(f"Unknown backend {backend}.")
        return local_devices(backend=backend)

    expected = model(images)
    monkeypatch.setattr(jax, "local_devices", without_cpu)
    assert isinstance(model(images), np.ndarray)
    np.testing.assert_array_equal(model(images), expected)
