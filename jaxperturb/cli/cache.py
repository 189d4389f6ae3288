"""The command line's folder of compiled programs and converted models."""

import os
from pathlib import Path

from platformdirs import user_cache_path

PROGRAM_BYTES = 2 * 2**30


def cache_folder(name: str) -> Path | None:
    """None if the user has turned the cache off, or if it cannot be written."""
    chosen = os.environ.get("JAXPERTURB_CACHE") or user_cache_path("jaxperturb")
    if chosen == "off":
        return None
    folder = Path(chosen, name)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # programs from it are run
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


def cache_programs() -> None:
    """JAX keys each by its code, its options, the device and JAX's version. Call this first."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (folder := cache_folder("programs")):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(PROGRAM_BYTES))
        # On some CPUs, XLA logs a false alarm about features at every hit (JAX issue 38445).
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
