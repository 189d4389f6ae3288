"""Replacing a folder's results, so that the old or the new ones are whole at every moment.

The new files are written to a hidden folder inside it. Once they are on disk, one small file
records the decision to swap. Whoever opens the folder after a crash finishes the swap.
"""

import json
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from jaxperturb.checks import some
from jaxperturb.io.files import flush_to_disk, remove_leftovers, write_json
from jaxperturb.runs.locks import alone
from jaxperturb.runtime.threads import map_in_order

_STAGING = ".replacement"
# The list of old files while they are deleted, and its name once they are gone.
_DELETING, _MOVING = ".deleting.json", ".moving.json"
_FLUSHING_THREADS = 8  # they wait for the disk, not for a core


class Replacement:
    def __init__(self, folder: Path) -> None:
        self.folder, self.staging = folder, folder / _STAGING

    def _new_files(self) -> list[str]:
        files = (path for path in self.staging.rglob("[!.]*") if path.is_file())
        names = (path.relative_to(self.staging).as_posix() for path in files)
        return sorted(name for name in names if not name.startswith("."))

    def discard(self) -> None:
        """Drop a replacement that was begun and not decided."""
        if self.staging.exists():
            shutil.rmtree(self.staging)

    def commit(self, old_files: Collection[str]) -> None:
        """Put the new files in place of these, which are paths within the folder."""
        new_files = self._new_files()
        if taken := [n for n in new_files if n not in old_files and (self.folder / n).exists()]:
            raise ValueError(
                f"{self.folder} holds {some(taken)}, which the earlier run did not write. Move "
                "that away, and give the same command without --overwrite."
            )
        paths = (self.staging / name for name in new_files)
        list(map_in_order(flush_to_disk, paths, _FLUSHING_THREADS))
        write_json(self.staging / _DELETING, sorted(set(old_files) - set(new_files)))
        flush_to_disk(self.staging / _DELETING)
        self.finish()

    def finish(self) -> None:
        """Complete a swap that has been decided, if there is one. Each step can be repeated."""
        deleting, moving = self.staging / _DELETING, self.staging / _MOVING
        if not (deleting.exists() or moving.exists()):
            return
        with alone(self.folder):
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
        # The names were read from a file, so none may lead out of the folder.
        paths = [
            Path(name) for name in names if not Path(name).anchor and ".." not in Path(name).parts
        ]
        for path in paths:
            (self.folder / path).unlink(missing_ok=True)
        for parent in sorted(
            {parent for path in paths for parent in path.parents[:-1]}, reverse=True
        ):
            with suppress(OSError):  # it holds something else
                (self.folder / parent).rmdir()
