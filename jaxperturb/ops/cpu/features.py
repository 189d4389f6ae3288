"""Which vector instructions this processor has."""

from functools import cache

import numpy as np

# What NumPy calls AVX-512, before version 2.4 and since.
_AVX512_NAMES = ("AVX512_SKX", "X86_V4")


@cache
def has_avx512() -> bool:
    """Return whether the processor has AVX-512, which changes which kernel is the fastest."""
    extensions = np.show_config("dicts").get("SIMD Extensions", {})
    available = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return any(name in available for name in _AVX512_NAMES)
