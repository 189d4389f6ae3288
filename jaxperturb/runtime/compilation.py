"""Compiling programs, and running one on several chunks at once: on threads, or on devices."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxperturb.runtime.devices import Capacity, check_memory, compiler_options, device_of
from jaxperturb.runtime.threads import map_in_order

AXIS = "images"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


class _ProgramCache:
    """The compiled programs of one architecture.

    JAX keeps a program for as long as its jitted function lives, which for ours would be for ever.
    So each cache has its own jitted copies, and its programs are freed with it.
    """

    def __init__(self) -> None:
        self._copies: dict[Any, Any] = {}
        self._wrappers: dict[Any, tuple[Callable[..., Any], int]] = {}

    def jitted(self, function: Any, static: dict[str, Any]) -> Any:
        key = function, *static.items()
        if key not in self._copies:
            self._copies[key] = jax.jit(partial(function.__wrapped__, **static))
        return self._copies[key]

    def first_wrapper(self, compiled: Any) -> tuple[Callable[..., Any], int]:
        """The compiled function and its memory use. Both are cached, as each costs milliseconds."""
        executable = compiled.runtime_executable()
        if executable not in self._wrappers:
            needed = 0
            if sizes := compiled.memory_analysis():
                needed = sizes.temp_size_in_bytes + sizes.argument_size_in_bytes
                needed += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
            self._wrappers[executable] = compiled, needed
        return self._wrappers[executable]


_caches: WeakValueDictionary[Any, _ProgramCache] = WeakValueDictionary()
# That of the model which ran last. It outlives the model, so that the next of its kind finds it.
_latest = _ProgramCache()


def programs_for(architecture: Hashable) -> object:
    """Keep the coming programs with this architecture's, while the caller holds the result."""
    global _latest
    _latest = _caches.setdefault(architecture, _ProgramCache())
    return _latest


def compile_for(
    function: Any, *args: Any, quick: bool = False, **static: Any
) -> Callable[..., Any]:
    """Compile a jitted function in this thread, for others to call. JAX caches the result.

    JAX's context managers (precision, default device) hold only in the thread that entered them.
    """
    device, programs = device_of(args), _latest
    lowered = programs.jitted(function, static).lower(*args)
    program, needed = programs.first_wrapper(lowered.compile(compiler_options(device, quick=quick)))
    check_memory("One step with these settings", needed, device)
    return program


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def on_each_device(lane: Callable[[Any, Any], Any], mesh: Mesh) -> Callable[[Any, Any], Any]:
    """`lane(shared, own)`, where each device has its own rows of `own` and of the result."""
    # No device hears of another, so there is nothing for `check_vma` to check.
    return jax.shard_map(lane, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=SPLIT, check_vma=False)


@cache
def _for_mesh(function: Any, mesh: Mesh, static: tuple[tuple[str, Any], ...]) -> Any:
    return jax.jit(
        on_each_device(lambda shared, own: function(*shared, *own, **dict(static)), mesh)
    )


def _spread(parts: Sequence[Any], mesh: Mesh) -> Any:
    """One pytree whose arrays have a part on each device. Spare devices repeat the last."""

    def join(*leaves: Any) -> jax.Array:
        shards = jax.device_put(list(leaves), list(mesh.devices))
        shape = (len(shards) * len(shards[0]), *shards[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, SPLIT), shards)

    return jax.tree.map(join, *parts, *[parts[-1]] * (mesh.size - len(parts)))


def _part_on(device: jax.Device, array: jax.Array) -> jax.Array:
    return next(shard.data for shard in array.addressable_shards if shard.device == device)


class Programs:
    """One run's compiled functions. Even with JAX's cache, finding one again takes milliseconds."""

    def __init__(self) -> None:
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self._copies: dict[int, tuple[Any, jax.Array]] = {}

    def find(self, function: Any, *args: Any, **static: Any) -> Callable[..., Any]:
        """The program for arguments like these."""
        leaves, structure = jax.tree.flatten(args)
        signature = function, structure, *map(np.shape, leaves), *static.items()
        if signature not in self._compiled:
            self._compiled[signature] = compile_for(function, *args, **static)
        return self._compiled[signature]

    def __call__(self, function: Any, *args: Any, **static: Any) -> Any:
        return self.find(function, *args, **static)(*args)

    def side_by_side(
        self,
        capacity: Capacity,
        function: Any,
        shared: tuple,
        parts: Iterable[tuple],
        **static: Any,
    ) -> Iterator[Any]:
        """Compile now, and then yield `function(*shared, *part)` for each part, a lane for each.

        The parts have equal shapes, and neither they nor the results hold scalars.
        """
        rest = iter(parts)
        first = list(islice(rest, max(2, capacity.lanes)))
        # One chunk stays on one device, unless the program for all of them is already there.
        if capacity.devices and (len(first) > 1 or self._copies):
            mesh = mesh_of(capacity.devices)
            spread = _for_mesh(function, mesh, tuple(static.items()))
            shared = self._replicated(shared, mesh)
            program = partial(self.find(spread, shared, _spread(first, mesh)), shared)
            return _in_waves(program, mesh, chain(first, rest))
        program = partial(self.find(function, *shared, *first[0], **static), *shared)

        def call(part: tuple) -> Any:
            return jax.block_until_ready(program(*part))

        if len(first) == 1:
            return map(call, first)
        return map_in_order(call, chain(first, rest), capacity.lanes)

    def _replicated(self, shared: tuple, mesh: Mesh) -> tuple:
        """The weights are copied to the devices once, not for every call."""
        leaves, structure = jax.tree.flatten(shared)
        everywhere = partial(jax.device_put, device=NamedSharding(mesh, WHOLE))
        self._copies = {
            id(leaf): self._copies.get(id(leaf)) or (leaf, everywhere(leaf)) for leaf in leaves
        }
        return jax.tree.unflatten(structure, [self._copies[id(leaf)][1] for leaf in leaves])


def _in_waves(program: Callable[[Any], Any], mesh: Mesh, parts: Iterator[Any]) -> Iterator[Any]:
    """Results come back to the first device, where the small programs between two calls run."""
    while wave := list(islice(parts, mesh.size)):
        results = jax.block_until_ready(program(_spread(wave, mesh)))
        for device in mesh.devices[: len(wave)]:
            yield jax.device_put(jax.tree.map(partial(_part_on, device), results), mesh.devices[0])
