"""Resuming a run folder of format 1, which jaxperturb 0.1.0 wrote."""

from collections.abc import Sequence

from jaxperturb.io.inputs import Input
from jaxperturb.runs.fingerprints import fingerprint
from jaxperturb.runs.job import Job
from jaxperturb.runs.settings import RunSettings, identity

# Format 1 lacks these. At their published values, a method computes what it did without them.
_ADDED_SETTINGS = ("task", "tolerance", "relative", "noise_scale", "border", "max_patches")
# The same holds for these, but only at these values.
_ADDED_DEFAULTS = {"target_classes": 9, "momentum": None, "diversity": None, "random_start": True}
_ADDED_PREPROCESSING = ("crop_rounding", "pixel_range")


def identity_of(settings: RunSettings, inputs: Sequence[Input]) -> RunSettings:
    """Return the identity that format 1 gave to such a run, with the keys in the same order."""
    older = {
        name: value for name, value in identity(settings).items() if name not in _ADDED_SETTINGS
    }
    for name, default in _ADDED_DEFAULTS.items():
        if name in older and older[name] == default:
            del older[name]
    older["files_fingerprint"] = fingerprint([(str(item.path), item.id) for item in inputs])
    older["preprocessing"] = {
        name: value
        for name, value in settings["preprocessing"].items()
        if name not in _ADDED_PREPROCESSING
    }
    return older


def what_changed(job: Job) -> str | None:
    """Say why rows of format 1 cannot be mixed with this job's, or return None if they can."""
    preprocessing = job.model.preprocessing
    if job.head.task != "softmax":
        return f"the outputs of a {job.head.task} model are no longer read as softmax classes"
    if preprocessing.pixel_range or preprocessing.crop_rounding != "even":
        return "the images are now read in another way"
    if job.model.defender:
        return "a defended model is now told from another in a new way"
    return job.changed_since_format_1()
