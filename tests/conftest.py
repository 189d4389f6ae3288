import gc
import os
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

# PyTorch shares the card with JAX in these tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Compiling takes most of the time on tiny inputs, so LLVM's optimiser is off. JAX 0.10 also has an
# older code generator, which is twice as quick. Tests marked `optimised` compile as users do.
QUICK_FLAGS = ["--xla_backend_optimization_level=0"]
USERS_OPTIONS = {"xla_backend_optimization_level": 3}
if version("jaxlib").startswith("0.10."):
    QUICK_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
    USERS_OPTIONS["xla_cpu_use_fusion_emitters"] = True
os.environ["XLA_FLAGS"] = " ".join([*QUICK_FLAGS, os.environ.get("XLA_FLAGS", "")])
# Tracing makes many objects, and each full collection walks all of PyTorch and JAX.
gc.set_threshold(50_000, 20, 100)

os.environ["JAXPERTURB_CACHE"] = "off"

import jax
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.gpu.emulation import as_gpu, with_tf32
from jaxperturb.ops.backend import default_device, full_float32, is_gpu
from jaxperturb.runtime import compilation as compiled
from tests.helpers import tiny_module

jax.config.update("jax_numpy_rank_promotion", "raise")
torch.backends.cudnn.allow_tf32 = False
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # its threads spin while they wait, and starve the other worker
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # shrinking would compile hundreds of programs
    max_examples=int(os.environ.get("EXAMPLES", "12")),
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--as-gpu", action="store_true", help="give the CPU a card's schedule, kernels and TF32"
    )


@pytest.fixture(scope="session", autouse=True)
def _as_gpu_if_asked(request):
    if not request.config.getoption("--as-gpu") or is_gpu(default_device()):
        yield
        return
    with as_gpu(largest_chunk=16), with_tf32():
        yield


@pytest.fixture(autouse=True)
def _device_and_precision_as_marked(request):
    marks, on_gpu = {mark.name for mark in request.node.iter_markers()}, is_gpu(default_device())
    if "cpu" in marks and on_gpu:
        pytest.skip("it is about the CPU's kernels or schedule")
    if "gpu" in marks and not on_gpu:
        pytest.skip("it needs a card, or --as-gpu")
    with full_float32() if "float32" in marks and on_gpu else nullcontext():
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _optimised_where_marked(request, monkeypatch):
    usual = compiled.compiler_options

    def as_for_users(device, quick):
        return USERS_OPTIONS | (usual(device, quick=quick) or {})

    if request.node.get_closest_marker("optimised"):
        monkeypatch.setattr(compiled, "compiler_options", as_for_users)


@pytest.fixture(scope="session")
def shared():
    """The folder of recorded results and public data, which lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "golden").is_dir():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"the recorded results and photographs are not in {folder}")
    return folder


@pytest.fixture(scope="session")
def photographs(shared):
    return sorted((shared / "data/imagenet200").glob("*.JPEG"))


@pytest.fixture(scope="session")
def module():
    return tiny_module()


@pytest.fixture(scope="session")
def model(module):
    names = [f"thing {index}" for index in range(8)] + ["tabby, tabby cat", "=cmd $x_$ [/b]"]
    return tb.convert(module, (20, 24, 3), (0.5, 0.4, 0.3), (0.2, 0.3, 0.25), class_names=names)


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    jp.save_model(model, path)
    return path


@pytest.fixture(scope="session")
def images():
    return np.random.default_rng(0).random((5, 20, 24, 3), np.float32)


@pytest.fixture(scope="session")
def resnet18_source():
    return tb.load_source("resnet18.a1_in1k")


@pytest.fixture(scope="session")
def resnet18(resnet18_source):
    return resnet18_source.classifier()


@pytest.fixture
def compilations():
    """A list that grows with every program that XLA compiles."""
    events = []

    def listener(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture(scope="session")
def mnist_root(shared, tmp_path_factory):
    """torchvision unpacks beside the archives, so it gets a copy."""
    root = tmp_path_factory.mktemp("data")
    (root / "MNIST/raw").mkdir(parents=True)
    for archive in (shared / "data/MNIST/raw").iterdir():
        (root / "MNIST/raw" / archive.name).write_bytes(archive.read_bytes())
    return root


@pytest.fixture(scope="session")
def mnist(mnist_root):
    return tb.load_dataset("mnist", root=mnist_root)
