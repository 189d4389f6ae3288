"""Control over which operations XLA fuses into one loop."""

from typing import TypeVar

from jax import lax

from jaxperturb.ops.backend import default_device, is_gpu

Arrays = TypeVar("Arrays")


def materialize(x: Arrays) -> Arrays:
    """Return `x`, an array or a pytree of arrays, and make XLA write it to memory at this point.

    XLA fuses the operations that compute a value into each operation that reads it. On a CPU that
    can be many times slower than storing the value: a value with several readers is computed again
    for each, and a loop that is fused into a reduction, or over a short axis, is not vectorised.
    XLA neither fuses nor simplifies across this call. Mathematically it is the identity.

    JAX 0.10 drops the barrier before it fuses, so our programs are compiled with that pass off.
    On a GPU memory traffic costs more than arithmetic, so there XLA is left to fuse.
    """
    return x if is_gpu(default_device()) else lax.optimization_barrier(x)
