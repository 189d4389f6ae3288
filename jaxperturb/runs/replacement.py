"""Replacing a folder's results, so that the old or the new ones are whole at every moment.

The new files are written to a hidden staging folder inside it. Once they are on disk, one small
file records the decision to swap. Whoever opens the folder after a crash finishes the swap.
"""

import json
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from jaxperturb.checks import some
from jaxperturb.io.files import flush_to_disk, remove_leftovers, write_json
from jaxperturb.runs.locks import shared_files_lock
from jaxperturb.runtime.threads import map_in_order

_STAGING = ".replacement"
# This file records the decision to swap, and lists the old files to delete.
_DELETING = ".deleting.json"
# It gets this name once they are gone, while the new files are moved into place.
_MOVING = ".moving.json"
_FLUSHING_THREADS = 8  # they wait for the disk, not for a core


class Replacement:
    """Swaps the files that are written to `staging` into `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.staging = folder / _STAGING

    def _new_files(self) -> list[str]:
        """List the staged files, without hidden ones, by their paths within the staging folder."""
        files = (path for path in self.staging.rglob("[!.]*") if path.is_file())
        names = (path.relative_to(self.staging).as_posix() for path in files)
        return sorted(name for name in names if not name.startswith("."))

    def discard(self) -> None:
        """Delete the staged files of a replacement that was never committed."""
        if self.staging.exists():
            shutil.rmtree(self.staging)

    def commit(self, old_files: Collection[str]) -> None:
        """Put the staged files in place of `old_files`, which are paths within the folder."""
        new_files = self._new_files()
        in_the_way = [
            name for name in new_files if name not in old_files and (self.folder / name).exists()
        ]
        if in_the_way:
            raise ValueError(
                f"{self.folder} holds {some(in_the_way)}, which the earlier run did not write. "
                "Move that away, and run the same again without `overwrite`."
            )
        paths = (self.staging / name for name in new_files)
        list(map_in_order(flush_to_disk, paths, _FLUSHING_THREADS))
        write_json(self.staging / _DELETING, sorted(set(old_files) - set(new_files)))
        flush_to_disk(self.staging / _DELETING)
        self.finish()

    def finish(self) -> None:
        """Complete a swap that has been committed, if there is one. Each step can be repeated."""
        deleting = self.staging / _DELETING
        moving = self.staging / _MOVING
        if not (deleting.exists() or moving.exists()):
            return
        with shared_files_lock(self.folder):
            if deleting.exists():
                self._delete(json.loads(deleting.read_bytes()))
                deleting.replace(moving)
            if moving.exists():
                for name in self._new_files():
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(self.staging / name, self.folder / name)
                remove_leftovers(self.folder)
                shutil.rmtree(self.staging)

    def _delete(self, names: Collection[str]) -> None:
        """Delete these files, and the subfolders that are then empty."""
        # The names were read from a file, so none may lead out of the folder.
        paths = [path for path in map(Path, names) if not path.anchor and ".." not in path.parts]
        for path in paths:
            (self.folder / path).unlink(missing_ok=True)
        subfolders = {parent for path in paths for parent in path.parents[:-1]}
        for subfolder in sorted(subfolders, reverse=True):  # the innermost first
            with suppress(OSError):  # it holds something else
                (self.folder / subfolder).rmdir()
