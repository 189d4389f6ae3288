"""Compiling programs, and running one on several chunks at once: on threads, or on devices."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import chain, count, islice
from math import inf
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxperturb.ops.backend import default_device, full_float32, is_gpu
from jaxperturb.runtime.devices import Capacity, check_memory, compiler_options, device_of
from jaxperturb.runtime.threads import map_in_order
from jaxperturb.types import PyTree

# A function that has been through `jax.jit`.
Jitted: TypeAlias = Callable[..., PyTree]
# The same after compilation, for arguments of fixed shapes.
Program: TypeAlias = Callable[..., PyTree]

AXIS = "images"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


_trace_numbers = count()


@jax.jit
def _numbered_trace() -> jax.Array:
    """Its shape changes whenever JAX would trace again: after `clear_caches`, or a new setting."""
    return jnp.empty(next(_trace_numbers))


class Call(NamedTuple):
    """What a program is compiled from. `options` are the compiler's."""

    function: Jitted
    args: tuple[PyTree, ...]
    static: dict[str, Hashable]
    device: jax.Device
    options: dict[str, int | str] | None

    @property
    def traced(self) -> Callable[..., PyTree]:
        """The function without its `jit`."""
        return self.function.__wrapped__  # type: ignore[attr-defined]

    def signature(self) -> Hashable:
        """All that the program depends on."""
        leaves, structure = jax.tree.flatten(self.args)
        arrays = [(jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves]
        settings = *self.static.items(), *(self.options or {}).items()
        jax_state = _numbered_trace.eval_shape().shape
        return self.function, structure, *arrays, settings, self.device, jax_state

    def compile(self) -> jax.stages.Compiled:
        lowered = lower_for(self.device, self.function, *self.args, **self.static)
        # XLA takes numbers as options too, which JAX's annotation leaves out.
        return lowered.compile(self.options)  # type: ignore[arg-type]


# What compiles a call. The command line puts its cache of traces here.
compiler: Callable[[Call], jax.stages.Compiled] = Call.compile


class _ProgramCache:
    """The compiled programs of one architecture.

    JAX keeps a program for as long as its jitted function lives, and ours are module-level
    functions that live for ever. So each cache jits its own copies, and is freed with its programs.
    """

    def __init__(self) -> None:
        self._copies: dict[Hashable, jax.stages.Wrapped] = {}
        self._programs: dict[Hashable, tuple[Program, int]] = {}

    def jitted(self, function: Jitted, static: dict[str, Hashable]) -> jax.stages.Wrapped:
        """This cache's copy of a jitted function, with its static arguments bound."""
        key = function, *static.items()
        if key not in self._copies:
            # Only `jit` is taken off. Any `shard_map` under it must stay.
            inner = function.__wrapped__  # type: ignore[attr-defined]
            self._copies[key] = jax.jit(partial(inner, **static))
        return self._copies[key]

    def with_memory_use(self, call: Call) -> tuple[Program, int]:
        """Return the call's program and its memory use.

        Both are kept here, since finding them in JAX's own caches takes milliseconds.
        """
        key = call.signature()
        if key not in self._programs:
            compiled = compiler(call)
            self._programs[key] = compiled, _memory_use(compiled)
        return self._programs[key]


def _memory_use(compiled: jax.stages.Compiled) -> int:
    """The bytes that one call needs, or 0 if the backend does not say."""
    sizes = compiled.memory_analysis()
    if not sizes:
        return 0
    new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.temp_size_in_bytes + sizes.argument_size_in_bytes + new_outputs


_caches: WeakValueDictionary[Hashable, _ProgramCache] = WeakValueDictionary()
# The cache of the model that ran last. It outlives that model, so a fine-tuned copy can use it.
_latest = _ProgramCache()


def programs_for(architecture: Hashable) -> object:
    """File the next programs under this architecture. They live while the result is held."""
    global _latest
    _latest = _caches.setdefault(architecture, _ProgramCache())
    return _latest


@contextmanager
def tracing_for(device: jax.Device) -> Iterator[None]:
    """Trace for this kind of device.

    It is in full float32, apart from any part that chooses another precision, as a search does.
    """
    is_like_default = device.platform == default_device().platform
    with full_float32(), nullcontext() if is_like_default else jax.default_device(device):
        yield


def lower_for(
    device: jax.Device, function: Jitted, *args: PyTree, **static: Hashable
) -> jax.stages.Lowered:
    """Trace a jitted function for this kind of device."""
    with tracing_for(device):
        return _latest.jitted(function, static).lower(*args)


def compile_for(
    function: Jitted,
    *args: PyTree,
    quick: bool = False,
    capacity: Capacity | None = None,
    **static: Hashable,
) -> Program:
    """Compile a jitted function for these arguments. Raise if it needs too much memory.

    The result is cached. JAX's context managers (precision, default device) hold only in the thread
    that entered them. So programs are compiled in the caller's thread, and others only call them.
    """
    device = capacity.device if capacity else device_of(args)
    limit = capacity.program_bytes if capacity else inf
    call = Call(function, args, static, device, compiler_options(device, quick=quick))
    program, needed = _latest.with_memory_use(call)
    check_memory("One step with these settings", needed, device, limit)
    return program


def shapes_of(arrays: PyTree, sharding: jax.sharding.Sharding | None = None) -> PyTree:
    """Describe each array of a pytree, to trace a function without its values."""

    def describe(array: PyTree) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(array)
        return jax.ShapeDtypeStruct(
            kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type
        )

    return jax.tree.map(describe, arrays)


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def on_each_device(
    lane: Callable[[PyTree, PyTree], PyTree], mesh: Mesh
) -> Callable[[PyTree, PyTree], PyTree]:
    """Run `lane(shared, rows)` on every device, each with its part of `rows` and of the result."""
    # The devices never exchange values, so there is nothing for `check_vma` to check.
    return jax.shard_map(lane, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=SPLIT, check_vma=False)


@cache
def _for_mesh(function: Jitted, mesh: Mesh, static: tuple[tuple[str, Hashable], ...]) -> Jitted:
    def lane(shared: tuple, rows: tuple) -> PyTree:
        return function(*shared, *rows, **dict(static))

    return jax.jit(on_each_device(lane, mesh))


def _sharded(parts: Sequence[PyTree], mesh: Mesh) -> PyTree:
    """Join parts into one pytree with a part on each device. Spare devices repeat the last part."""

    def join(*leaves: jax.Array) -> jax.Array:
        shards = jax.device_put(list(leaves), list(mesh.devices))
        shape = (len(shards) * len(shards[0]), *shards[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, SPLIT), shards)

    repeats = [parts[-1]] * (mesh.size - len(parts))
    return jax.tree.map(join, *parts, *repeats)


class Programs:
    """The compiled programs of one run, and the lanes that they run on.

    Within a run, shapes alone tell programs apart, which is quicker than a call's whole signature.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._compiled: dict[Hashable, Program] = {}
        self._uses_all_devices = False
        # By the id of each shared array: the array, which keeps its id in use, and its replica.
        self._replicas: dict[int, tuple[jax.Array, jax.Array]] = {}

    def find(self, function: Jitted, *args: PyTree, **static: Hashable) -> Program:
        """The program for arguments of these shapes, which is compiled on first use."""
        leaves, structure = jax.tree.flatten(args)
        signature = function, structure, *map(np.shape, leaves), *static.items()
        if signature not in self._compiled:
            program = compile_for(function, *args, quick=False, capacity=self.capacity, **static)
            self._compiled[signature] = program
        return self._compiled[signature]

    def in_turn(
        self, function: Jitted, shared: tuple, parts: Iterable[tuple], **static: Hashable
    ) -> Iterator[PyTree]:
        """Compile now, and then yield `function(*shared, *part)` for each part, in order.

        The devices take the parts in turn, and each result stays on the device that made it. A card
        is not waited for. The parts have equal shapes, and neither they nor the results hold
        scalars.
        """
        rest = iter(parts)
        first = list(islice(rest, max(1, len(self.capacity.devices))))
        # One chunk stays on one device, unless the programs for all devices are already there.
        self._uses_all_devices |= len(first) > 1
        if not self._uses_all_devices:
            program = self.find(function, *shared, *first[0], **static)
            return (program(*shared, *part) for part in chain(first, rest))
        mesh = mesh_of(self.capacity.devices)
        on_mesh = _for_mesh(function, mesh, tuple(static.items()))
        shared = jax.tree.map(partial(self._replica, mesh), shared)
        program = partial(self.find(on_mesh, shared, _sharded(first, mesh)), shared)
        return _in_waves(program, mesh, chain(first, rest))

    def side_by_side(
        self, function: Jitted, shared: tuple, parts: Iterable[tuple], **static: Hashable
    ) -> Iterator[PyTree]:
        """Like `in_turn`, but for the network: on one CPU, each lane gets a thread."""
        if self.capacity.devices or is_gpu(self.capacity.device):
            return self.in_turn(function, shared, parts, **static)
        rest = iter(parts)
        first = list(islice(rest, 2))
        # JAX would compile once for NumPy's arrays, and again for those on a device.
        example = shapes_of(first[0], make_single_device_sharding(self.capacity.device))
        program = partial(self.find(function, *shared, *example, **static), *shared)

        def call(part: tuple) -> PyTree:
            return jax.block_until_ready(program(*part))

        if len(first) == 1:
            return map(call, first)
        return map_in_order(call, chain(first, rest), self.capacity.lanes)

    def _replica(self, mesh: Mesh, array: PyTree) -> jax.Array:
        """Copy a shared array to every device. Weights are copied once, not in each call."""
        if id(array) in self._replicas:
            return self._replicas[id(array)][1]
        replica = jax.device_put(array, NamedSharding(mesh, WHOLE))
        if isinstance(array, jax.Array):
            self._replicas[id(array)] = array, replica
        return replica


def _in_waves(program: Program, mesh: Mesh, parts: Iterator[tuple]) -> Iterator[PyTree]:
    """Run a part on each device at a time, and yield each device's result."""
    while wave := list(islice(parts, mesh.size)):
        leaves, structure = jax.tree.flatten(program(_sharded(wave, mesh)))
        shards = [{part.device: part.data for part in leaf.addressable_shards} for leaf in leaves]
        for device in mesh.devices[: len(wave)]:
            yield jax.tree.unflatten(structure, [by_device[device] for by_device in shards])
