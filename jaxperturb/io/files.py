"""Writing files so that a crash never leaves half of one."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]
_TEMPORARY_PREFIX = ".jaxperturb-"


def flush_to_disk(path: Path) -> None:
    """Wait until the file's contents would survive a power cut."""
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds."""
    path = Path(path)
    # Processes on different hosts can have the same id, so the name is random.
    temporary = path.with_name(f"{_TEMPORARY_PREFIX}{secrets.token_hex(6)}-{path.name}")
    try:
        yield temporary
        if path.exists():
            # Otherwise a power cut could leave an empty file in place of the old one.
            flush_to_disk(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Delete the temporary files of `replacing` that a killed process has left."""
    for file in folder.glob(f"{_TEMPORARY_PREFIX}*"):
        file.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    """Write indented JSON, replacing any earlier file in one step."""
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
