"""The command line's folder of compiled programs and converted models."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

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


def _drop_torn_entries(folder: Path) -> None:
    """JAX writes a program and then its time of use. Without that, no later write succeeds."""
    names = set(os.listdir(folder))
    for name in names:
        if name.endswith("-cache") and f"{name.removesuffix('-cache')}-atime" not in names:
            (folder / name).unlink(missing_ok=True)


def _heal_on_warnings(folder: Path) -> None:
    """JAX warns of an entry that it cannot read, and never replaces it. So it is deleted here."""
    show = warnings.showwarning

    def heal(message: Any, *place: Any) -> None:
        found = re.match(
            r"Error (\w+) persistent compilation cache entry for '(.*?)'", str(message)
        )
        if not found:
            show(message, *place)
        elif found[1] == "reading":  # the warning names only the function, not its exact entry
            for name in (name for name in os.listdir(folder) if name.startswith(f"{found[2]}-")):
                (folder / name).unlink(missing_ok=True)
        else:
            _drop_torn_entries(folder)

    warnings.showwarning = heal  # type: ignore[assignment]
    warnings.filterwarnings("always", "Error .* persistent compilation cache")


def cache_programs() -> None:
    """JAX keys each by its code, its options, the device and JAX's version. Call this first."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (folder := cache_folder("programs")):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        _drop_torn_entries(folder)
        _heal_on_warnings(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(PROGRAM_BYTES))
        # On some CPUs, XLA logs a false alarm about features at every hit (JAX issue 38445).
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
