"""The folder that every command writes: its layout, who may write to it, and for which run."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from jaxperturb.io.files import remove_leftovers, replacing

RUN_FORMAT = 1
DEFAULT_FIGURES = 100
SETTINGS, RESULTS, SUMMARY, REPORT = "settings.json", "results.csv", "summary.json", "report.html"
JOURNAL, ARRAYS, PICTURES, PREVIEWS = "journal", "arrays", "pictures", "previews"
ADVERSARIAL, RESTORED, PATCH = "adversarial", "restored", "patch.png"
SWEEP_TABLE, SWEEP_SHEET = "sweep.csv", "sweep.png"
CURVE_TABLE, CURVE_PLOT = "attack_results.csv", "curves.png"
# The journal goes first, so that no row outlives its files.
_SUBFOLDERS = JOURNAL, ARRAYS, PICTURES, PREVIEWS, ADVERSARIAL, RESTORED
_TOTALS = SUMMARY, REPORT, CURVE_TABLE, CURVE_PLOT, SWEEP_TABLE, SWEEP_SHEET
_LOCKS, _FORMAT_KEY = ".locks", "jaxperturb_run_format"
# These describe a run, and may differ when it goes on elsewhere.
_NOTES = {_FORMAT_KEY, "model", "device", "versions"}
_DIGESTS = {
    "model_fingerprint": "another model",
    "files_fingerprint": "other input files",
    "labels_fingerprint": "other labels",
}
START_ANEW = "Choose another --out, or add --overwrite."


class Share(NamedTuple):
    """This process is number `rank`, from 0, among `hosts`."""

    rank: int = 0
    hosts: int = 1


def is_run_folder(path: Path) -> bool:
    try:
        return _FORMAT_KEY in json.loads((path / SETTINGS).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def read_settings(path: Path) -> dict[str, Any]:
    if not is_run_folder(path):
        raise ValueError(f"{path} is not a run folder: it has no {SETTINGS} from jaxperturb.")
    settings = json.loads((path / SETTINGS).read_bytes())
    if settings[_FORMAT_KEY] > RUN_FORMAT:
        raise ValueError(
            f"{path} has run format {settings[_FORMAT_KEY]}, and this jaxperturb reads up to "
            f"{RUN_FORMAT}. Upgrade it."
        )
    return settings


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def identity(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that must stay the same for a run to go on."""
    return {name: value for name, value in settings.items() if name not in _NOTES}


class RunFolder:
    """Nothing in it changes until `start`, so a run that cannot start destroys nothing."""

    def __init__(
        self, path: Path, share: Share, overwrite: bool = False, inputs: Iterable[Path] = ()
    ) -> None:
        self.path, self.share, self._overwrite = path, share, overwrite
        self._lock_name = f"{share.rank}-of-{share.hosts}"
        if not 0 <= share.rank < share.hosts:
            raise ValueError(f"A host's number is from 0 to {share.hosts - 1}, not {share.rank}.")
        if overwrite and share.hosts > 1:
            raise ValueError(
                "With several hosts, --overwrite would delete what another has just done. Choose "
                "another --out, or remove the folder first."
            )
        if self._has_files() and not is_run_folder(path):
            raise ValueError(f"{path} exists and is not a run folder. Choose a new or empty --out.")
        doomed = {(path / name).resolve() for name in _SUBFOLDERS}
        if is_run_folder(path) and any(doomed.intersection(f.resolve().parents) for f in inputs):
            raise ValueError(f"Writing to {path} would delete inputs. Choose another --out.")
        self._refuse_rivals(own=True)

    def _has_files(self) -> bool:
        """Apart from what a process leaves that is killed before its first result."""
        if not self.path.is_dir():
            return self.path.exists()
        return any(p.name != _LOCKS and not p.match(f".*-{SETTINGS}") for p in self.path.iterdir())

    @contextmanager
    def _holding(self, name: str) -> Iterator[None]:
        """The system frees such a lock when its process dies."""
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.path / _LOCKS / name, timeout=0))
            except Timeout:
                raise ValueError(f"Another process is running in {self.path}.") from None
            yield

    def _refuse_rivals(self, *, own: bool) -> None:
        """Hosts that count themselves differently would take the same batches."""
        for lock in (self.path / _LOCKS).glob("*-of-*"):
            is_fellow = lock.name.endswith(f"-of-{self.share.hosts}")
            if not is_fellow or (own and lock.name == self._lock_name):
                with self._holding(lock.name):
                    pass

    @contextmanager
    def claimed(self) -> Iterator[None]:
        is_new = not self.path.exists()
        with self._holding(self._lock_name):
            self._refuse_rivals(own=False)
            try:
                yield
            finally:
                if self.share.hosts == 1 and not self._has_files():
                    shutil.rmtree(self.path / _LOCKS, ignore_errors=True)
                    with suppress(OSError):
                        if is_new:
                            self.path.rmdir()

    def alone(self) -> FileLock:
        """Keeps the hosts from writing the files that they share at the same moment."""
        return FileLock(self.path / _LOCKS / "shared")

    def earlier(self, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        """The settings of the run to go on with, if there is one. Any other run is refused."""
        if self._overwrite or not is_run_folder(self.path):
            return None
        stored = read_settings(self.path)
        differences = [
            _DIGESTS.get(name, f"{name} {stored.get(name)!r} (not {value!r})")
            for name, value in identity(settings).items()
            if stored.get(name) != value
        ]
        if differences:
            raise ValueError(
                f"{self.path} holds a run with {', '.join(differences[:3])}. {START_ANEW}"
            )
        return stored

    def start(self, settings: Mapping[str, Any]) -> None:
        """Make the folder this run's, and remove the totals, which are about to be out of date."""
        with self.alone():
            if not self.earlier(settings):
                for name in _SUBFOLDERS:
                    if (self.path / name).exists():
                        shutil.rmtree(self.path / name)
                for name in (RESULTS, PATCH):
                    (self.path / name).unlink(missing_ok=True)
                write_json(self.path / SETTINGS, {_FORMAT_KEY: RUN_FORMAT, **settings})
            for name in _TOTALS:
                (self.path / name).unlink(missing_ok=True)

    def tidy(self) -> None:
        """Remove the temporary files that killed processes have left."""
        remove_leftovers(self.path, (SETTINGS, RESULTS, PATCH, *_TOTALS))
        for name in (ADVERSARIAL, RESTORED):
            remove_leftovers(self.path / name, ["*"])
