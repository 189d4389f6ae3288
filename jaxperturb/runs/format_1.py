"""Going on with a run folder of format 1, which jaxperturb 0.1.0 wrote."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxperturb.io.fingerprints import fingerprint
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import identity
from jaxperturb.runs.job import Job

# Where these have their published values, a method computes what it did without them.
_ADDED_SETTINGS = ("task", "tolerance", "relative", "noise_scale", "border")
_ADDED_PREPROCESSING = ("crop_rounding", "pixel_range")


def settings_of(settings: Mapping[str, Any], inputs: Sequence[Input]) -> dict[str, Any]:
    """The identity that format 1 gives to a run with these settings, in its order."""
    older = {
        name: value for name, value in identity(settings).items() if name not in _ADDED_SETTINGS
    }
    older["files_fingerprint"] = fingerprint([(str(item.path), item.id) for item in inputs])
    fit = settings["preprocessing"]
    older["preprocessing"] = {name: fit[name] for name in fit if name not in _ADDED_PREPROCESSING}
    return older


def what_changed(job: Job) -> str | None:
    """Why rows of format 1 cannot stand beside this job's, or None if they can."""
    how = job.model.preprocessing
    if job.head.task != "softmax":
        return f"the outputs of a {job.head.task} model are no longer read as softmax classes"
    if how.pixel_range or how.crop_rounding != "even":
        return "the images are now read in another way"
    return job.changed_since_format_1()
