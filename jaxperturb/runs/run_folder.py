"""The folder that a run is written to: whether it may be used, and how an old run is replaced."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from jaxperturb.io import layout
from jaxperturb.io.files import remove_leftovers, write_json
from jaxperturb.io.layout import FORMAT_KEY, SETTINGS, is_run_folder
from jaxperturb.runs import locks
from jaxperturb.runs.journal import Journal
from jaxperturb.runs.replacement import Replacement
from jaxperturb.runs.settings import RUN_FORMAT, RunSettings, differences, read_settings

START_ANEW = "Choose another `out`, or add `overwrite=True`."
# File managers leave these, as they do hidden files, in any folder that has been looked at.
_CLUTTER = ("Thumbs.db", "desktop.ini")
_JOB_SUMMARY_FILES = {
    "evaluate": (layout.CURVE_TABLE, layout.CURVE_PLOT),
    "compare": (layout.COMPARISON_TABLE, layout.COMPARISON_TEXT, *layout.COMPARISON_FIGURES),
    "sweep": (layout.SWEEP_TABLE, layout.SWEEP_SHEET),
}


class HostRank(NamedTuple):
    """This process's place: it is host number `rank`, from 0, among `hosts`."""

    rank: int = 0
    hosts: int = 1


def _summary_files(settings: RunSettings) -> list[str]:
    """List the files that a run writes once it has every row."""
    return [layout.SUMMARY, layout.REPORT, *_JOB_SUMMARY_FILES.get(settings["command"], ())]


def _top_level_files(settings: RunSettings) -> list[str]:
    """List the files that a run writes outside its subfolders, apart from its settings."""
    files = [*_summary_files(settings), layout.RESULTS]
    has_one_patch = settings.get("patch") or settings.get("train_images")
    if has_one_patch:
        files.append(layout.PATCH)
    return files


def refuse_another_run(folder: Path, stored: RunSettings, wanted: RunSettings) -> None:
    """Raise if the folder's `stored` settings are not those of the `wanted` run."""
    if changes := differences(stored, wanted):
        raise ValueError(f"{folder} holds a run with {', '.join(changes[:3])}. {START_ANEW}")


def _holds_anything(path: Path) -> bool:
    """Whether the path is a file, or a folder with more than a file manager's clutter."""
    if not path.is_dir():
        return path.exists()
    names = (entry.name for entry in path.iterdir())
    return any(not name.startswith(".") and name not in _CLUTTER for name in names)


def check_destination(
    path: Path, share: HostRank, overwrite: bool, inputs: Iterable[Path] = ()
) -> None:
    """Raise if this host may not write a run on these input files to `path`."""
    if not 0 <= share.rank < share.hosts:
        raise ValueError(f"A host's number is from 0 to {share.hosts - 1}, not {share.rank}.")
    if overwrite and share.hosts > 1:
        raise ValueError(
            "With several hosts, `overwrite` would delete what another has just done. Choose "
            "another `out`, or remove the folder first."
        )
    locks.refuse_other_writers(path, share.rank, share.hosts)
    if _holds_anything(path) and not is_run_folder(path):
        raise ValueError(f"{path} exists and is not a run folder. Choose a new or empty `out`.")
    if is_run_folder(path):
        subfolders = {(path / name).resolve() for name in layout.SUBFOLDERS}
        if any(subfolders.intersection(file.resolve().parents) for file in inputs):
            raise ValueError(f"Writing to {path} would delete inputs. Choose another `out`.")


class Destination:
    """Where a run is written. Call `open`, `start` and `publish`, in that order.

    An earlier run is not touched until `start`, so a run that cannot start destroys nothing.

    Attributes:
        path: The folder that the user named.
        working_folder: Where files are written now. While the run replaces another, that is a
            hidden folder inside `path`.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.working_folder = path
        self._overwrite = overwrite
        self._replacement = Replacement(path)

    def open(self, settings: RunSettings) -> RunSettings | None:
        """Choose the working folder. Return the settings of the run that it holds, if any."""
        self._replacement.finish()
        staging = self._replacement.staging
        if self._overwrite and is_run_folder(self.path):
            self._refuse_foreign_files(settings)
            self._replacement.discard()
            self.working_folder = staging
        elif is_run_folder(staging) and not differences(read_settings(staging), settings):
            self.working_folder = staging  # resume an overwrite that was interrupted
        return self._stored_settings()

    def _stored_settings(self) -> RunSettings | None:
        return read_settings(self.working_folder) if is_run_folder(self.working_folder) else None

    def _refuse_foreign_files(self, settings: RunSettings) -> None:
        """Raise if the new run would replace a file that the earlier run did not write."""
        for name in set(_top_level_files(settings)) - self._earlier_files():
            if (self.path / name).exists():
                raise ValueError(
                    f"{self.path / name} is not from the earlier run. Move it away first."
                )

    def _earlier_files(self) -> set[str]:
        """Return the paths of all that the run in `path` may have written."""
        return {SETTINGS, *_top_level_files(read_settings(self.path)), *Journal(self.path).files()}

    def start(self, settings: RunSettings) -> None:
        """Write the run's settings, and remove its summaries, which will soon be out of date."""
        self.working_folder.mkdir(parents=True, exist_ok=True)
        with locks.shared_files_lock(self.path):
            stored = self._stored_settings()
            if stored is None or stored[FORMAT_KEY] != RUN_FORMAT:
                write_json(self.working_folder / SETTINGS, {FORMAT_KEY: RUN_FORMAT, **settings})
            else:  # another host may have begun since `open`
                refuse_another_run(self.path, stored, settings)
            for name in _summary_files(settings):
                (self.working_folder / name).unlink(missing_ok=True)

    def tidy(self) -> None:
        """Remove the temporary files that killed processes have left."""
        for name in (".", *layout.IMAGE_FOLDERS):
            remove_leftovers(self.working_folder / name)

    def publish(self) -> None:
        """Put the finished run in place of the one that it replaces, if there is one."""
        if self.working_folder != self.path:
            self._replacement.commit(self._earlier_files())
            self.working_folder = self.path
