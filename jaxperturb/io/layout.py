"""The names of the files in run folders and training folders, and how to recognise such a folder.

Nothing here imports NumPy or JAX, since the command line reads it before it shows its help.
"""

import json
from pathlib import Path

# The key in settings.json that holds the version of the run folder's format.
FORMAT_KEY = "jaxperturb_run_format"
# How many of a run's first images get large pictures.
DEFAULT_FIGURES = 100

# The files of every run.
SETTINGS = "settings.json"
RESULTS = "results.csv"
SUMMARY = "summary.json"
REPORT = "report.html"

# The files of some jobs.
PATCH = "patch.png"
SWEEP_TABLE = "sweep.csv"
SWEEP_SHEET = "sweep.png"
COMPARISON_TABLE = "comparison.csv"
COMPARISON_TEXT = "comparison.md"
COMPARISON_FIGURES = "comparison.png", "comparison.pdf"
CURVE_TABLE = "attack_results.csv"
CURVE_PLOT = "curves.png"

# The subfolders of a run.
JOURNAL = "journal"
ARRAYS = "arrays"
PICTURES = "pictures"
PREVIEWS = "previews"
ADVERSARIAL = "adversarial"
RESTORED = "restored"
SUBFOLDERS = JOURNAL, ARRAYS, PICTURES, PREVIEWS, ADVERSARIAL, RESTORED
# These hold the images that a later run can take as its inputs.
IMAGE_FOLDERS = ADVERSARIAL, RESTORED
LOCKS = ".locks"

# The checkpoints of a training folder.
LAST_CHECKPOINT = "checkpoint.pth.tar"
BEST_CHECKPOINT = "model_best.pth.tar"

# The titles of the large pictures that jobs draw.
_FIGURES = "figure", "loss", "mask", "heatmap", "overlay", "perturbed", "patch", "sweep", "batch"


def files_for(name: str) -> list[str]:
    """List every file that a run may write for the input of this name."""
    images = [f"{folder}/{name}.{suffix}" for folder in IMAGE_FOLDERS for suffix in ("png", "npy")]
    figures = [f"{PICTURES}/{name}/{title}.png" for title in _FIGURES]
    return [f"{ARRAYS}/{name}.npz", f"{PREVIEWS}/{name}.jpg", *images, *figures]


def is_run_folder(path: Path) -> bool:
    """Whether the folder has a settings.json that jaxperturb wrote."""
    try:
        return FORMAT_KEY in json.loads((path / SETTINGS).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def is_output_folder(path: Path) -> bool:
    """Whether this is a run folder or a training folder."""
    return is_run_folder(path) or (
        (path / LAST_CHECKPOINT).exists() and (path / "params.txt").exists()
    )
