"""A run's settings.json: what goes into it, and which parts decide whether a run can resume."""

import hashlib
import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import TypeAlias

import numpy as np

from jaxperturb import __version__
from jaxperturb.checks import check_count
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import FORMAT_KEY, SETTINGS, is_run_folder
from jaxperturb.model.fitting import input_shape_of
from jaxperturb.runs.fingerprints import fingerprint, model_fingerprint
from jaxperturb.runs.job import Job
from jaxperturb.runs.journal import to_json
from jaxperturb.runtime.devices import device_of
from jaxperturb.runtime.threads import usable_cores
from jaxperturb.types import Json

RUN_FORMAT = 2
RunSettings: TypeAlias = Mapping[str, Json]

# These entries only describe a run. They may differ when it resumes.
_DESCRIPTIVE = FORMAT_KEY, "model", "data", "device", "versions"
# What it means, in words, when one of these digests differs.
_DIGEST_MEANINGS = {
    "model_fingerprint": "another model",
    "files_fingerprint": "other input files",
    "labels_fingerprint": "other labels",
    "method_fingerprint": "other code for the method",
}
# An array with more values is stored as its fingerprint.
_MAX_STORED_VALUES = 64
_LIBRARIES = "jax", "optax", "numpy", "pillow"


def _storable(value: np.ndarray | np.generic) -> Json:
    if np.size(value) > _MAX_STORED_VALUES:
        return f"array {fingerprint(value)}"
    return to_json(value)


def describe_run(
    job: Job,
    inputs: Sequence[Input],
    figures: int,
    save_every: int | None,
    model_description: Mapping[str, object] | None,
) -> dict[str, Json]:
    """Return the settings of a run, in the form in which they read back from JSON.

    The order of the keys enters the name of the default run folder, so it must stay.
    """
    model = job.model
    device = device_of(model.weights)
    labels = [-1 if item.label is None else item.label for item in inputs]
    versions = {"jaxperturb": __version__} | {name: version(name) for name in _LIBRARIES}
    settings = {
        "command": job.settings["command"],
        "input_shape": input_shape_of(model),
        "model_fingerprint": model_fingerprint(model),
        "files_fingerprint": fingerprint([(item.name, item.id) for item in inputs]),
        **job.settings,
        "labels_fingerprint": fingerprint(labels),
        "inputs": len(inputs),
        "figures": check_count("figures", figures, 0, 2**32),
        "bfloat16": model.precision == "bfloat16",
        **({"precision": model.precision} if model.precision in ("float32", "tf32") else {}),
        "mean": model.mean,
        "std": model.std,
        "preprocessing": asdict(model.preprocessing),
        **job.head.keywords(),
        "model": model_description,
        "data": {
            "first": str(inputs[0].path),
            "labels": inputs[0].label_source if inputs[0].label is not None else None,
        },
        "device": {
            "platform": device.platform,
            "kind": device.device_kind,
            "cores": usable_cores(),
            "search_precision": model.search_precision,
        },
        "versions": versions | {"python": platform.python_version()},
    }
    if save_every is not None:
        settings["save_every"] = check_count("save_every", save_every, 1, 2**32)
    return json.loads(json.dumps(settings, default=_storable))


def read_settings(folder: Path) -> dict[str, Json]:
    """Read a run folder's settings. Raise if it is none, or has a later format."""
    if not is_run_folder(folder):
        raise ValueError(f"{folder} is not a run folder: it has no {SETTINGS} from jaxperturb.")
    settings = json.loads((folder / SETTINGS).read_bytes())
    if settings[FORMAT_KEY] > RUN_FORMAT:
        raise ValueError(
            f"{folder} has run format {settings[FORMAT_KEY]}, and this jaxperturb reads up to "
            f"{RUN_FORMAT}. Upgrade it."
        )
    return settings


def identity(settings: RunSettings) -> dict[str, Json]:
    """Return the settings that must stay the same for a run to resume."""
    return {name: value for name, value in settings.items() if name not in _DESCRIPTIVE}


def identity_digest(settings: RunSettings) -> str:
    """Return a digest of the `identity`. The journal stores it with every batch."""
    return hashlib.sha256(json.dumps(identity(settings), sort_keys=True).encode()).hexdigest()[:16]


def differences(stored: RunSettings, wanted: RunSettings) -> list[str]:
    """List, in words, how the identity of a stored run differs from the wanted one."""
    return [
        _DIGEST_MEANINGS.get(name, f"{name} {stored.get(name)!r} (not {value!r})")
        for name, value in identity(wanted).items()
        if stored.get(name) != value
    ]


def run_title(settings: RunSettings) -> str:
    """Return the command and its method, such as "attack pgd"."""
    method = settings.get("method")
    return f"{settings['command']} {method}" if method else settings["command"]
