"""XLA's own compiler for an H100, on a machine without a card.

It needs JAX's CUDA plugin. There is no autotuning, so a real card may choose other kernels.
"""

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import NamedSharding

from benchmarks.gpu import kernels
from benchmarks.gpu.emulation import as_gpu
from jaxperturb.ops.backend import default_device
from jaxperturb.runtime import compilation
from jaxperturb.runtime.compilation import WHOLE, Jitted, Program, mesh_of
from jaxperturb.training import epochs
from jaxperturb.types import PyTree

# The limits of an H100 SXM with 80 GB, in the text form of XLA's `GpuTargetConfigProto`.
_DESCRIPTION = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version {{ major: 13 }}
dnn_version_info {{ major: 9 minor: 7 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: {2**31 - 1} block_dim_limit_y: {2**16 - 1} block_dim_limit_z: {2**16 - 1}
  registers_per_block_limit: {2**16} registers_per_core_limit: {2**16}
  shared_memory_per_block: {48 * 1024} shared_memory_per_block_optin: {227 * 1024}
  shared_memory_per_core: {228 * 1024} l2_cache_size: {50 * 2**20}
  device_memory_size: {80_995 * 2**20} memory_bandwidth: {3_352_320 * 10**6}
}}
"""


def start_without_card() -> None:
    """Let the CUDA plugin load without a driver, and compute on the CPU. Call this first."""
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@cache
def card() -> jax.Device:
    """A device that can be compiled for, but not run on."""
    jax.devices()  # loads the plugin
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_DESCRIPTION, topology="1x1x1"
    )
    return topology.devices[0]


class Compiled(NamedTuple):
    """One program, compiled for the card.

    Attributes:
        name: The name of its function.
        static: Its static arguments.
        arguments: The shapes of its other arguments.
        text: What the compiler has made of it.
        scratch: The bytes that it needs beside its arguments and results.
    """

    name: str
    static: dict[str, PyTree]
    arguments: PyTree
    text: str
    scratch: int

    @property
    def images(self) -> int:
        """How many images, or samples of them, are in the network at a time."""
        last_argument = self.arguments[-1]
        if self.name in ("advance", "_sum_chunk"):  # which end with ids and bounds
            last_argument = self.arguments[-2]
        chunk = self.static.get("slots") or jax.tree.leaves(last_argument)[0].shape[0]
        return chunk * self.static.get("group", 1)

    def step_kernels(self) -> list[kernels.Kernel]:
        return kernels.Program(self.text).step_kernels(self.static.get("block", 1))


def compile_for_card(function: Jitted, *args: PyTree, **static: Hashable) -> Compiled:
    """Compile as `compile_for` would on the card. Call this under `as_gpu`."""
    sharding = NamedSharding(mesh_of([card()]), WHOLE)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype, sharding=sharding), args
    )
    lowered = compilation.lower_for(default_device(), function, *shapes, **static)
    program = lowered.compile({"xla_gpu_autotune_level": 0})  # type: ignore[dict-item]
    memory, text = program.memory_analysis(), program.as_text()
    assert memory and text
    return Compiled(function.__name__, static, shapes, text, memory.temp_size_in_bytes)


@contextmanager
def compiling() -> Iterator[list[Compiled]]:
    """Run the methods as on the card, but compile each program for it instead of running it.

    Every program returns zeros, on which a search ends at once. The list grows with each program
    that is asked for.
    """
    programs: list[Compiled] = []
    known: dict[Hashable, Compiled] = {}

    def compile_only(
        function: Jitted,
        *args: PyTree,
        quick: bool = False,
        capacity: object = None,
        **static: Hashable,
    ) -> Program:
        leaves, structure = jax.tree.flatten(args)
        signature = function, structure, *map(np.shape, leaves), *static.items()
        if signature not in known:
            known[signature] = compile_for_card(function, *args, **static)
        programs.append(known[signature])
        shapes = jax.eval_shape(partial(function, **static), *args)
        return lambda *_: jax.device_put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))

    with (
        as_gpu(),
        patch.object(compilation, "compile_for", compile_only),
        patch.object(epochs, "compile_for", compile_only),
    ):
        yield programs
