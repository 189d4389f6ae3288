"""File locks that allow one writer for each output folder, or one for each host's part of it.

A process holds a lock named by its rank and the count of hosts, such as "0-of-4". The system frees
the lock when the process dies.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from jaxperturb.io.layout import LOCKS


@contextmanager
def _holding(folder: Path, name: str) -> Iterator[None]:
    """Hold the lock of this name, or raise at once if another process does."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / LOCKS / name, timeout=0))
        except Timeout:
            raise ValueError(f"Another process is running in {folder}.") from None
        yield


def refuse_other_writers(
    folder: Path, rank: int = 0, hosts: int = 1, *, holds_own_lock: bool = False
) -> None:
    """Raise if a process that would take the same batches is running in the folder.

    That is one with the same rank, or with another count of hosts.
    """
    for lock in (folder / LOCKS).glob("*-of-*"):
        has_other_count = not lock.name.endswith(f"-of-{hosts}")
        has_same_rank = lock.name == f"{rank}-of-{hosts}"
        if has_other_count or (has_same_rank and not holds_own_lock):
            with _holding(folder, lock.name):
                pass


@contextmanager
def claimed(folder: Path, rank: int = 0, hosts: int = 1) -> Iterator[None]:
    """Hold this host's right to write in the folder.

    If a single host writes nothing, the locks are removed, and so is a folder that was new.
    """
    is_new = not folder.exists()
    with _holding(folder, f"{rank}-of-{hosts}"):
        refuse_other_writers(folder, rank, hosts, holds_own_lock=True)
        try:
            yield
        finally:
            if hosts == 1 and all(path.name == LOCKS for path in folder.iterdir()):
                with suppress(OSError):
                    for lock in (folder / LOCKS).iterdir():
                        lock.unlink()
                    (folder / LOCKS).rmdir()
                    if is_new:
                        folder.rmdir()


def shared_files_lock(folder: Path) -> FileLock:
    """Return the lock at which hosts wait their turn to write the files that they share."""
    return FileLock(folder / LOCKS / "shared")
