"""`run_files`: what the commands do, from Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxperturb.attack.robustness import robustness
from jaxperturb.defend.removal import remove_patch
from jaxperturb.io.files import PathLike
from jaxperturb.io.layout import DEFAULT_FIGURES, is_run_folder
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.preprocessing import Fit
from jaxperturb.runs.boxes import BoxFile
from jaxperturb.runs.job import Job
from jaxperturb.runs.jobs.attack import ATTACKERS, AttackJob
from jaxperturb.runs.jobs.defend import DefendJob
from jaxperturb.runs.jobs.evaluate import EvaluateJob
from jaxperturb.runs.jobs.explain import EXPLAINERS, ExplainJob
from jaxperturb.runs.run_folder import Share
from jaxperturb.runs.runner import Observer, Plan, run_job
from jaxperturb.runs.saved_run import SavedRun, load_run
from jaxperturb.runs.sources import OWN_LABELS, Selection, Source
from jaxperturb.types import Progress


@dataclass
class _Telling(Observer):
    progress: Any

    def advanced(self, done: float, total: float) -> None:
        if self.progress:
            self.progress(done, total)


def _job(method: Callable[..., Any], model: Classifier, seed: int, **settings: Any) -> Job:
    if method is robustness or method is remove_patch:
        return (EvaluateJob if method is robustness else DefendJob)(model, seed, **settings)
    for name in (name for name, known in EXPLAINERS.items() if known.function is method):
        return ExplainJob(model, name, seed, **settings)
    for name in (name for name, known in ATTACKERS.items() if known is method):
        return AttackJob(model, name, seed, **settings)
    raise ValueError(
        f"run_files takes an explainer, an attack, robustness or remove_patch, not {method!r}."
    )


def run_files(
    method: Callable[..., Any],
    model: Classifier,
    inputs: Any,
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
    **settings: Any,
) -> SavedRun:
    """Stream any number of images through `method` into the run folder `out`.

    The same call goes on where an earlier one stopped. A file that cannot be read costs its row.

    Args:
        method: An explainer, an attack, `robustness` or `remove_patch`.
        inputs: Files and folders; a table of files and labels; an .npz; a `Dataset`; or a PyTorch
            Dataset or DataLoader of pixels in [0, 1], without its normalisation.
        labels, label_column: A table of files and classes and its column, or "folders". A data set
            brings its own labels, which "none" leaves out.
        label_offset: Added to class indices, such as -1 for labels that count from 1. Without
            it, labels that fit far better when shifted are refused.
        split: "test" (the default) or "train", of an .npz.
        limit: Take a sample of this many images over all classes, drawn with `seed`.
        fit, pixel_range: As in `load_images`.
        wordnet_ids: For labels such as n01440764: `torch_bridge.wordnet_ids(1000)`.
        figures: How many of the first images get large pictures.
        save_every: The images in a batch, which is the most that a crash loses.
        overwrite: Start anew. The run that `out` holds is replaced once the new one is whole.
        share: This host's number and the count of hosts. By default those of `jax.distributed`.
        progress: Called with the images done and to do on this host.
        settings: The method's own. Explainers also take `target`, `scores` and `boxes` (a JSON
            file), attacks `target`, `random_target` and `floats`, and `robustness` `save_examples`.
    """
    model = model.with_fit(fit, pixel_range)
    if labels is None and method is remove_patch:
        labels = OWN_LABELS
    selection = Selection(
        labels, label_column, label_offset, split, limit, seed, method is robustness
    )
    items = Source(inputs).inputs(model, selection, lambda size: wordnet_ids)
    if settings.get("boxes"):
        settings["boxes"] = BoxFile(Path(settings["boxes"]), items, model)
    hosts = Share(*(share or (jax.process_index(), jax.process_count())))
    plan = Plan(Path(out), overwrite, figures, save_every, hosts)
    run_job(_job(method, model, seed, **settings), items, plan, _Telling(progress))
    # A host without a share may be done before any other has begun.
    return load_run(out) if is_run_folder(Path(out)) else SavedRun(Path(out), {}, [], None)
