"""Compiling programs, and running one on several chunks at once: on threads, or on devices."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from typing import TypeAlias
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxperturb.runtime.devices import Capacity, check_memory, compiler_options, device_of
from jaxperturb.runtime.threads import map_in_order
from jaxperturb.types import PyTree

# A function that has been through `jax.jit`.
Jitted: TypeAlias = Callable[..., PyTree]
# The same after compilation, for arguments of fixed shapes.
Program: TypeAlias = Callable[..., PyTree]

AXIS = "images"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


class _ProgramCache:
    """The compiled programs of one architecture.

    JAX keeps a program for as long as its jitted function lives, and ours are module-level
    functions that live for ever. So each cache jits its own copies, and is freed with its programs.
    """

    def __init__(self) -> None:
        self._copies: dict[Hashable, jax.stages.Wrapped] = {}
        self._wrappers: dict[Hashable, tuple[Program, int]] = {}

    def jitted(self, function: Jitted, static: dict[str, Hashable]) -> jax.stages.Wrapped:
        """This cache's copy of a jitted function, with its static arguments bound."""
        key = function, *static.items()
        if key not in self._copies:
            self._copies[key] = jax.jit(partial(inspect.unwrap(function), **static))
        return self._copies[key]

    def with_memory_use(self, compiled: jax.stages.Compiled) -> tuple[Program, int]:
        """Return the compiled function and its memory use.

        Both are cached, as a new wrapper's first call and the analysis each cost milliseconds.
        """
        executable = compiled.runtime_executable()
        if executable not in self._wrappers:
            self._wrappers[executable] = compiled, _memory_use(compiled)
        return self._wrappers[executable]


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


def compile_for(
    function: Jitted, *args: PyTree, quick: bool = False, **static: Hashable
) -> Program:
    """Compile a jitted function for these arguments. JAX caches the result.

    JAX's context managers (precision, default device) hold only in the thread that entered them.
    So programs are compiled in the caller's thread, and other threads only call them.
    """
    device, programs = device_of(args), _latest
    lowered = programs.jitted(function, static).lower(*args)
    # XLA takes numbers as options too, which JAX's annotation leaves out.
    compiled = lowered.compile(compiler_options(device, quick=quick))  # type: ignore[arg-type]
    program, needed = programs.with_memory_use(compiled)
    check_memory("One step with these settings", needed, device)
    return program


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


def _shard_on(device: jax.Device, array: jax.Array) -> jax.Array:
    return next(shard.data for shard in array.addressable_shards if shard.device == device)


class Programs:
    """The compiled programs of one run.

    They are held here because a look-up in JAX's own cache takes milliseconds.
    """

    def __init__(self) -> None:
        self._compiled: dict[Hashable, Program] = {}
        # By the id of each shared array: the array, which keeps its id in use, and its replica.
        self._replicas: dict[int, tuple[object, jax.Array]] = {}

    def find(self, function: Jitted, *args: PyTree, **static: Hashable) -> Program:
        """The program for arguments of these shapes, which is compiled on first use."""
        leaves, structure = jax.tree.flatten(args)
        signature = function, structure, *map(np.shape, leaves), *static.items()
        if signature not in self._compiled:
            self._compiled[signature] = compile_for(function, *args, quick=False, **static)
        return self._compiled[signature]

    def __call__(self, function: Jitted, *args: PyTree, **static: Hashable) -> PyTree:
        return self.find(function, *args, **static)(*args)

    def side_by_side(
        self,
        capacity: Capacity,
        function: Jitted,
        shared: tuple,
        parts: Iterable[tuple],
        **static: Hashable,
    ) -> Iterator[PyTree]:
        """Compile now, and then yield `function(*shared, *part)` for each part, in order.

        Each part runs on a lane of its own. The parts have equal shapes, and neither they nor the
        results hold scalars.
        """
        rest = iter(parts)
        first = list(islice(rest, max(2, capacity.lanes)))
        # One chunk stays on one device, unless the program for all devices is already there.
        if capacity.devices and (len(first) > 1 or self._replicas):
            mesh = mesh_of(capacity.devices)
            on_mesh = _for_mesh(function, mesh, tuple(static.items()))
            shared = self._replicated(shared, mesh)
            program = partial(self.find(on_mesh, shared, _sharded(first, mesh)), shared)
            return _in_waves(program, mesh, chain(first, rest))
        program = partial(self.find(function, *shared, *first[0], **static), *shared)

        def call(part: tuple) -> PyTree:
            return jax.block_until_ready(program(*part))

        if len(first) == 1:
            return map(call, first)
        return map_in_order(call, chain(first, rest), capacity.lanes)

    def _replicated(self, shared: tuple, mesh: Mesh) -> tuple:
        """Copy the shared arrays to every device. The weights are copied once, not in each call."""
        leaves, structure = jax.tree.flatten(shared)
        replicate = partial(jax.device_put, device=NamedSharding(mesh, WHOLE))
        self._replicas = {
            id(leaf): self._replicas.get(id(leaf)) or (leaf, replicate(leaf)) for leaf in leaves
        }
        return jax.tree.unflatten(structure, [self._replicas[id(leaf)][1] for leaf in leaves])


def _in_waves(program: Program, mesh: Mesh, parts: Iterator[tuple]) -> Iterator[PyTree]:
    """Run a part on each device at a time.

    The results come back to the first device, where the small programs between two calls run.
    """
    while wave := list(islice(parts, mesh.size)):
        results = jax.block_until_ready(program(_sharded(wave, mesh)))
        for device in mesh.devices[: len(wave)]:
            yield jax.device_put(jax.tree.map(partial(_shard_on, device), results), mesh.devices[0])
