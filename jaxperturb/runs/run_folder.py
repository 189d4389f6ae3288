"""A run's folder: which run it holds, and how another takes its place."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxperturb.io import layout
from jaxperturb.io.files import remove_leftovers, write_json
from jaxperturb.io.layout import FORMAT_KEY, RUN_FORMAT, SETTINGS, is_run_folder, read_settings
from jaxperturb.runs import locks
from jaxperturb.runs.journal import Journal
from jaxperturb.runs.replacement import Replacement

_DIGESTS = {
    "model_fingerprint": "another model",
    "files_fingerprint": "other input files",
    "labels_fingerprint": "other labels",
}
# File managers leave these, as they do hidden files, in any folder that has been looked at.
_CLUTTER = ("Thumbs.db", "desktop.ini")
START_ANEW = "Choose another --out, or add --overwrite."


class Share(NamedTuple):
    """This process is number `rank`, from 0, among `hosts`."""

    rank: int = 0
    hosts: int = 1


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """How a stored run differs from the `wanted` settings, in words."""
    return [
        _DIGESTS.get(name, f"{name} {stored.get(name)!r} (not {value!r})")
        for name, value in layout.identity(wanted).items()
        if stored.get(name) != value
    ]


class RunFolder:
    """Nothing in it changes until `start`, so a run that cannot start destroys nothing.

    Attributes:
        path: The folder that the user named.
        writing: Where the run is written. While it replaces another, that is a hidden folder.
    """

    def __init__(
        self, path: Path, share: Share, overwrite: bool = False, inputs: Iterable[Path] = ()
    ) -> None:
        self.path = self.writing = path
        self.share, self._overwrite, self._replacement = share, overwrite, Replacement(path)
        if not 0 <= share.rank < share.hosts:
            raise ValueError(f"A host's number is from 0 to {share.hosts - 1}, not {share.rank}.")
        if overwrite and share.hosts > 1:
            raise ValueError(
                "With several hosts, --overwrite would delete what another has just done. Choose "
                "another --out, or remove the folder first."
            )
        locks.refuse_rivals(path, *share)
        if self._has_files() and not is_run_folder(path):
            raise ValueError(f"{path} exists and is not a run folder. Choose a new or empty --out.")
        doomed = {(path / name).resolve() for name in layout.SUBFOLDERS}
        if is_run_folder(path) and any(doomed.intersection(f.resolve().parents) for f in inputs):
            raise ValueError(f"Writing to {path} would delete inputs. Choose another --out.")

    def _has_files(self) -> bool:
        if not self.path.is_dir():
            return self.path.exists()
        return any(p.name[0] != "." and p.name not in _CLUTTER for p in self.path.iterdir())

    def open(self, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        """Choose where to write. Returns the settings that are stored there, if any."""
        self._replacement.finish()
        staging = self._replacement.staging
        if self._overwrite and is_run_folder(self.path):
            self._refuse_foreign_files(settings)
            self._replacement.discard()
            self.writing = staging
        elif is_run_folder(staging) and not differences(read_settings(staging), settings):
            self.writing = staging
        return read_settings(self.writing) if is_run_folder(self.writing) else None

    def _refuse_foreign_files(self, settings: Mapping[str, Any]) -> None:
        for name in set(layout.top_files_of(settings)) - self._own_files():
            if (self.path / name).exists():
                raise ValueError(
                    f"{self.path / name} is not from the earlier run. Move it away first."
                )

    def _own_files(self) -> set[str]:
        """What the run in `path` has written."""
        return {
            SETTINGS,
            *layout.top_files_of(read_settings(self.path)),
            *Journal(self.path).files(),
        }

    def start(self, settings: Mapping[str, Any]) -> None:
        """Make the folder this run's, and remove its totals, which are about to be out of date."""
        self.writing.mkdir(parents=True, exist_ok=True)
        with locks.alone(self.path):
            stored = read_settings(self.writing) if is_run_folder(self.writing) else {}
            if stored.get(FORMAT_KEY) != RUN_FORMAT:
                write_json(self.writing / SETTINGS, {FORMAT_KEY: RUN_FORMAT, **settings})
            elif found := differences(stored, settings):  # another host has begun since `open`
                raise ValueError(
                    f"{self.path} holds a run with {', '.join(found[:3])}. {START_ANEW}"
                )
            for name in layout.totals_of(settings):
                (self.writing / name).unlink(missing_ok=True)

    def tidy(self) -> None:
        """Remove the temporary files that killed processes have left."""
        for name in (".", layout.ADVERSARIAL, layout.RESTORED):
            remove_leftovers(self.writing / name)

    def publish(self) -> None:
        """Once the run is whole, put it in place of the one that it replaces."""
        if self.writing != self.path:
            self._replacement.commit(self._own_files())
            self.writing = self.path
