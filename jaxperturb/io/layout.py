"""The names of the files that the commands write, and how to tell their folders."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

RUN_FORMAT, FORMAT_KEY = 2, "jaxperturb_run_format"
DEFAULT_FIGURES = 100
SETTINGS, RESULTS, SUMMARY, REPORT = "settings.json", "results.csv", "summary.json", "report.html"
JOURNAL, ARRAYS, PICTURES, PREVIEWS = "journal", "arrays", "pictures", "previews"
ADVERSARIAL, RESTORED, PATCH = "adversarial", "restored", "patch.png"
SWEEP_TABLE, SWEEP_SHEET = "sweep.csv", "sweep.png"
CURVE_TABLE, CURVE_PLOT = "attack_results.csv", "curves.png"
SUBFOLDERS = JOURNAL, ARRAYS, PICTURES, PREVIEWS, ADVERSARIAL, RESTORED
LAST, BEST = "checkpoint.pth.tar", "model_best.pth.tar"
LOCKS = ".locks"
_FIGURES = "figure", "loss", "mask", "heatmap", "overlay", "perturbed", "patch", "sweep", "batch"
_OWN_TOTALS = {"evaluate": (CURVE_TABLE, CURVE_PLOT), "sweep": (SWEEP_TABLE, SWEEP_SHEET)}


def totals_of(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """The files that a run with these settings writes once it has every row."""
    return SUMMARY, REPORT, *_OWN_TOTALS.get(settings["command"], ())


def top_files_of(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """All that such a run writes outside its subfolders, apart from its settings."""
    has_one_patch = settings.get("patch") or settings.get("train_images")
    return *totals_of(settings), RESULTS, *([PATCH] if has_one_patch else [])


def files_for(name: str) -> list[str]:
    """Every file that a run may write for the input of this name."""
    images = [f"{kind}/{name}.{end}" for kind in (ADVERSARIAL, RESTORED) for end in ("png", "npy")]
    figures = [f"{PICTURES}/{name}/{title}.png" for title in _FIGURES]
    return [f"{ARRAYS}/{name}.npz", f"{PREVIEWS}/{name}.jpg", *images, *figures]


def is_run_folder(path: Path) -> bool:
    try:
        return FORMAT_KEY in json.loads((path / SETTINGS).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def is_output_folder(path: Path) -> bool:
    """Of a run or a training, whose pictures are no inputs."""
    return is_run_folder(path) or ((path / LAST).exists() and (path / "params.txt").exists())


def read_settings(path: Path) -> dict[str, Any]:
    if not is_run_folder(path):
        raise ValueError(f"{path} is not a run folder: it has no {SETTINGS} from jaxperturb.")
    settings = json.loads((path / SETTINGS).read_bytes())
    if settings[FORMAT_KEY] > RUN_FORMAT:
        raise ValueError(
            f"{path} has run format {settings[FORMAT_KEY]}, and this jaxperturb reads up to "
            f"{RUN_FORMAT}. Upgrade it."
        )
    return settings


def identity(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that must stay the same for a run to go on. The others only describe it."""
    notes = FORMAT_KEY, "model", "data", "device", "versions"
    return {name: value for name, value in settings.items() if name not in notes}


def run_mark(settings: Mapping[str, Any]) -> str:
    """A digest of the `identity`, which every line of the run's journal carries."""
    return hashlib.sha256(json.dumps(identity(settings), sort_keys=True).encode()).hexdigest()[:16]
