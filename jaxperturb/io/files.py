"""Writing files so that a crash never leaves half of one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path that takes the place of `path` if the block succeeds."""
    path = Path(path)
    temporary = path.with_name(f".{os.getpid()}-{path.name}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(folder: Path, patterns: Iterable[str]) -> None:
    """The temporary files of `replacing` that a killed process left, for these names."""
    for pattern in patterns:
        for file in folder.glob(f".[0-9]*-{pattern}"):
            file.unlink()
