"""Which vector instructions this processor has."""

from functools import cache

import numpy as np


@cache
def has_avx512() -> bool:
    """Whether the processor has AVX-512, which changes which kernel is the fastest."""
    extensions = np.show_config("dicts").get("SIMD Extensions", {})
    known = *extensions.get("baseline", ()), *extensions.get("found", ())
    return not {"AVX512_SKX", "X86_V4"}.isdisjoint(known)  # its name before and from NumPy 2.4
