"""`run_files`: what the commands do, from Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax

from jaxperturb.attack.result import Attack
from jaxperturb.attack.robustness import robustness
from jaxperturb.defend.certificate import Certificate
from jaxperturb.defend.removal import Defence
from jaxperturb.engine.declaration import declaration_of
from jaxperturb.engine.settings import Settings
from jaxperturb.explain.explanation import Explanation
from jaxperturb.io.files import PathLike
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import DEFAULT_FIGURES, is_run_folder
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import check_model
from jaxperturb.model.preprocessing import Fit
from jaxperturb.runs.boxes import BoxFile
from jaxperturb.runs.job import Job
from jaxperturb.runs.jobs.attack import AttackJob
from jaxperturb.runs.jobs.certify import CertifyJob
from jaxperturb.runs.jobs.defend import DefendJob
from jaxperturb.runs.jobs.evaluate import EvaluateJob
from jaxperturb.runs.jobs.explain import ExplainJob
from jaxperturb.runs.jobs.kinds import result_type_of
from jaxperturb.runs.run_folder import HostRank
from jaxperturb.runs.runner import Observer, Plan, run_job
from jaxperturb.runs.saved_run import SavedRun, load_run
from jaxperturb.runs.sources import OWN_LABELS, Selection, Source, Sources
from jaxperturb.types import Progress

# The keywords that belong to each kind of job, and not to its method.
_JOB_KEYWORDS = {
    Explanation: ("target", "scores", "boxes"),
    Attack: ("target", "random_target", "floats", "judges"),
    Defence: (),
    Certificate: (),
}


@dataclass
class _ProgressObserver(Observer):
    progress: Progress | None

    def advanced(self, done: float, total: float) -> None:
        if self.progress:
            self.progress(done, total)


def _job_for(
    method: Callable[..., object],
    model: Classifier,
    inputs: Sequence[Input],
    seed: int,
    keywords: Settings,
) -> Job:
    declared = declaration_of(method)
    if declared.function is robustness:
        return EvaluateJob(model, seed, **declared.bound | keywords)
    any_jobs = {name for names in _JOB_KEYWORDS.values() for name in names}
    settings = {name: value for name, value in keywords.items() if name not in any_jobs}
    result_type = result_type_of(declared, model, inputs, settings)
    own = {name: keywords[name] for name in _JOB_KEYWORDS[result_type] if name in keywords}
    settings = {name: value for name, value in keywords.items() if name not in own}
    if result_type is Attack:
        return AttackJob(model, method, seed, settings, **own)
    if result_type is Defence:
        return DefendJob(model, method, seed, settings)
    if result_type is Certificate:
        return CertifyJob(model, method, seed, settings)
    if own.get("boxes"):
        own["boxes"] = BoxFile(Path(own["boxes"]), inputs, model)
    return ExplainJob(model, method, seed, settings, **own)


def run_files(
    method: Callable[..., object],
    model: Classifier,
    inputs: Sources,
    out: PathLike,
    *,
    labels: PathLike | None = None,
    label_column: str | None = None,
    label_offset: int | None = None,
    split: str | None = None,
    limit: int | None = None,
    wordnet_ids: Sequence[str] = (),
    seed: int = 0,
    fit: Fit | None = None,
    pixel_range: tuple[float, float] | None = None,
    figures: int = DEFAULT_FIGURES,
    save_every: int | None = None,
    overwrite: bool = False,
    share: tuple[int, int] | None = None,
    progress: Progress | None = None,
    **settings: object,
) -> SavedRun:
    """Stream any number of images through a method into a run folder, as the commands do.

    The same call resumes where an earlier one stopped. A file that cannot be read costs its row.

    Args:
        method: An explainer, an attack, `robustness`, `remove_patch` or `certify_patch`; or your
            own function with the same signature. Annotate what yours returns, or it is first
            tried on one image.
        model: The classifier. It needs an `input_shape`.
        inputs: Files and folders; a table of files and labels; an .npz; a `Dataset`; or a PyTorch
            Dataset or DataLoader of pixels in [0, 1], without its normalisation.
        out: The run folder.
        labels: A table of files and classes, or "folders". A data set brings its own labels,
            which "none" leaves out.
        label_column: That table's column of classes. By default it is found by its heading.
        label_offset: Added to class indices, such as -1 for labels that count from 1. Without
            it, labels that fit far better when shifted are refused.
        split: "test" (the default) or "train", of an .npz.
        limit: Take a sample of this many images over all classes. By default all are taken.
        wordnet_ids: For labels such as n01440764: `torch_bridge.wordnet_ids(1000)`.
        seed: Seeds the method's noise, and the sample.
        fit: "crop", "pad" or "squash". By default the model's own way.
        pixel_range: The values of black and white in 16-bit and float files, as in `load_images`.
        figures: How many of the first images get large pictures.
        save_every: The images in a batch, which is the most that a crash loses. By default it is
            chosen for the method and the device.
        overwrite: Start anew. The run that `out` holds is replaced once the new one is whole.
        share: This host's number and the count of hosts. By default those of `jax.distributed`.
        progress: Called with the images that are done and the images in all, on this host.
        **settings: The method's own. Explainers also take `target`, `scores` and `boxes` (a JSON
            file), and `robustness` takes `save_examples`. Attacks take `target`, `random_target`,
            `floats`, and `judges`: a dict of other models by name, to try the examples on.

    Returns:
        The run, read back from its folder.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> data = jp.Dataset(np.uint8(255 * images), np.array([0, 0]))
        >>> run = jp.run_files(jp.pgd, model, data, "run", eps=0.1)
        >>> [row["success"] for row in run.rows]
        [True, True]
    """
    check_model(model)
    model, declared = model.with_fit(fit, pixel_range), declaration_of(method)
    if labels is None and declared.result_type in (Defence, Certificate):
        labels = OWN_LABELS
    needs_labels = declared.function is robustness
    selection = Selection(labels, label_column, label_offset, split, limit, seed, needs_labels)
    items = Source(inputs).inputs(model, selection, lambda size: wordnet_ids)
    hosts = HostRank(*(share or (jax.process_index(), jax.process_count())))
    plan = Plan(Path(out), overwrite, figures, save_every, hosts)
    run_job(
        _job_for(method, model, items, seed, settings), items, plan, _ProgressObserver(progress)
    )
    # A host without a share may be done before any other has begun.
    return load_run(out) if is_run_folder(Path(out)) else SavedRun(Path(out), {}, [], None)
