"""How near a pass comes to the machine's peak FLOP/s, and how much of it is matrix products."""

import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import jax
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workload import Workload

# How the names of XLA's kernels for matrix products and convolutions begin.
_MATMUL_KERNELS = ("ynn", "xnn", "dot", "convolution", "gemm", "cudnn")
# These operations contain others, whose time would be counted twice.
_CONTROL_FLOW = ("while", "call", "cond")


@cache
def peak_flops(device: str) -> float:
    """Return the operations per second in a large matrix product, by the faster framework."""
    side = 2048 if device == "cpu" else 8192
    tensor = torch.rand(side, side, device=device)
    array = jax.device_put(tensor.cpu().numpy())
    matmul = jax.jit(jax.numpy.matmul)
    calls = (
        lambda: float((tensor @ tensor)[0, 0]),  # reading an entry waits for a GPU
        lambda: matmul(array, array).block_until_ready(),
    )
    seconds = []
    for _ in range(5):
        for call in calls:
            started = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


def operations(workload: Workload) -> int:
    """Count the operations of one image's forward pass and input gradient.

    Only matrix products and convolutions count, and those as if computed directly.
    """
    image = workload.tensor(workload.images(1)).requires_grad_()
    # The counter does not know the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        workload.module(image).sum().backward()
    return counter.get_total_flops()


def fraction_in_matmuls(call: Callable[[], object]) -> float:
    """Profile a call, and return the fraction of XLA's time in matrix products and convolutions."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(call())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = (event for plane in profile.planes for line in plane.lines for event in line.events)
    kernels = [
        (event.name, event.duration_ns)
        for event in events
        if "hlo_op" in dict(event.stats) and not event.name.startswith(_CONTROL_FLOW)
    ]
    in_matmuls = sum(duration for name, duration in kernels if name.startswith(_MATMUL_KERNELS))
    return in_matmuls / sum(duration for _, duration in kernels)
