"""The command line's folder of compiled programs and converted models."""

import os
import re
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

from platformdirs import user_cache_path

MAX_PROGRAM_BYTES = 2 * 2**30
_CACHE_WARNING = re.compile(
    r"Error (?P<action>\w+) persistent compilation cache entry for '(?P<function>.*?)'"
)


def cache_folder(name: str) -> Path | None:
    """Create and return a subfolder of the cache, or None if that is off or cannot be written."""
    root = os.environ.get("JAXPERTURB_CACHE") or user_cache_path("jaxperturb")
    if root == "off":
        return None
    folder = Path(root, name)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # private, as programs in it are run
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


def source_files(package: str) -> list[tuple[str, int, int]]:
    """List the path, size and time of a package's files. Its version would miss local edits."""
    spec = find_spec(package)
    if spec is None or spec.submodule_search_locations is None:
        return []
    roots = spec.submodule_search_locations
    files = sorted(str(file) for root in roots for file in Path(root).rglob("*.py"))
    stats = {file: os.stat(file) for file in files}
    return [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]


def make_room(folder: Path, pattern: str, max_bytes: float) -> None:
    """Delete the least recently used of these files, until the rest are within the size limit."""
    total = 0
    for entry in sorted(folder.glob(pattern), key=os.path.getmtime, reverse=True):
        total += entry.stat().st_size
        if total > max_bytes:
            entry.unlink()


def _drop_incomplete_entries(folder: Path) -> None:
    """Delete the programs that lack their second file, which holds the time of their last use.

    A crash can leave such a program, and then every later write to JAX's cache fails.
    """
    names = set(os.listdir(folder))
    for name in names:
        if name.endswith("-cache") and f"{name.removesuffix('-cache')}-atime" not in names:
            (folder / name).unlink(missing_ok=True)


def _heal_on_warnings(folder: Path) -> None:
    """Delete damaged entries when JAX warns of them. JAX itself never replaces them."""
    show = warnings.showwarning

    def heal(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        match = _CACHE_WARNING.match(str(message))
        if not match:
            show(message, category, filename, lineno, file, line)
        elif match["action"] == "reading":
            # The warning names only the function, so all its entries go.
            for name in os.listdir(folder):
                if name.startswith(f"{match['function']}-"):
                    (folder / name).unlink(missing_ok=True)
        else:
            _drop_incomplete_entries(folder)

    warnings.showwarning = heal
    warnings.filterwarnings("always", "Error .* persistent compilation cache")


def cache_programs() -> None:
    """Turn on JAX's cache of compiled programs, unless the user has. Call this before JAX loads.

    JAX looks a program up by its code, its options, the device and JAX's version.
    """
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and (folder := cache_folder("programs")):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        _drop_incomplete_entries(folder)
        _heal_on_warnings(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_PROGRAM_BYTES))
        # On some CPUs, XLA logs a false alarm about features at every hit (JAX issue 38445).
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
