"""One writer for each output folder, or one for each host's share of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from jaxperturb.io.layout import LOCKS


@contextmanager
def _holding(folder: Path, name: str) -> Iterator[None]:
    """The system frees such a lock when its process dies."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / LOCKS / name, timeout=0))
        except Timeout:
            raise ValueError(f"Another process is running in {folder}.") from None
        yield


def refuse_rivals(folder: Path, rank: int = 0, hosts: int = 1, *, holds_own: bool = False) -> None:
    """Hosts that count themselves differently would take the same batches."""
    for lock in (folder / LOCKS).glob("*-of-*"):
        is_fellow, is_own = lock.name.endswith(f"-of-{hosts}"), lock.name == f"{rank}-of-{hosts}"
        if not is_fellow or (is_own and not holds_own):
            with _holding(folder, lock.name):
                pass


@contextmanager
def claimed(folder: Path, rank: int = 0, hosts: int = 1) -> Iterator[None]:
    """The right to write. If nothing gets written, nothing is left behind either."""
    is_new = not folder.exists()
    with _holding(folder, f"{rank}-of-{hosts}"):
        refuse_rivals(folder, rank, hosts, holds_own=True)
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


def alone(folder: Path) -> FileLock:
    """Keeps the hosts from writing the files that they share at the same moment."""
    return FileLock(folder / LOCKS / "shared")
