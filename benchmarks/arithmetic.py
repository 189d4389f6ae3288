"""How near a pass comes to what the machine can multiply, and where its time goes."""

import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jax
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workload import Workload

_PRODUCTS = ("ynn", "xnn", "dot", "convolution", "gemm", "cudnn")
_CONTAINERS = ("while", "call", "cond")


@cache
def peak_rate(device: str) -> float:
    """Operations a second in a large matrix product, by the faster framework."""
    side = 2048 if device == "cpu" else 8192
    matrix = torch.rand(side, side, device=device)
    array, product = jax.device_put(matrix.cpu().numpy()), jax.jit(jax.numpy.matmul)
    calls = (
        lambda: float((matrix @ matrix)[0, 0]),
        lambda: product(array, array).block_until_ready(),
    )
    times = []
    for call in calls * 5:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


def operations(workload: Workload) -> int:
    """In the direct products of one image's forward pass and input gradient."""
    image = workload.tensor(workload.images(1)).requires_grad_()
    # The counter does not know the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        workload.module(image).sum().backward()
    return counter.get_total_flops()


def share_in_products(call: Callable[[], Any]) -> float:
    """Of the time in XLA's kernels, by JAX's profiler."""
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
        if "hlo_op" in dict(event.stats) and not event.name.startswith(_CONTAINERS)
    ]
    products = sum(length for name, length in kernels if name.startswith(_PRODUCTS))
    return products / sum(length for _, length in kernels)
