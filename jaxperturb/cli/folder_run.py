"""A command's way from its arguments to a finished run folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from jaxperturb.checks import some
from jaxperturb.cli.cluster import Cluster
from jaxperturb.cli.data_options import DataOptions, parse_pixel_range
from jaxperturb.cli.introduction import class_list, introduce
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import RunOptions
from jaxperturb.cli.terminal import SOME_FAILED, ProgressBar, console
from jaxperturb.io.boxes import BoxFile
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import REPORT, is_run_folder
from jaxperturb.model.classes import short_name
from jaxperturb.runs.batches import OK, Failure
from jaxperturb.runs.job import Job
from jaxperturb.runs.run_folder import RunFolder, Share
from jaxperturb.runs.runner import Observer, Plan, run_job
from jaxperturb.runs.sources import classes_of


class _Watcher(Observer):
    def __init__(self, bar: ProgressBar) -> None:
        self.bar = bar
        self.folder: Path | None = None

    def began(self, folder: Path, done: int, total: int) -> None:
        self.folder = folder
        self.bar.restart(done, total)
        if done:
            console.print(f"{done} of {total} image(s) are in {folder} from before.")

    def advanced(self, done: float, total: float) -> None:
        self.bar.advanced(done, total)

    def failed(self, item: Input, failure: Failure) -> None:
        console.print(f"{item.path} is left out: {failure.error}", style="red")


def wordnet_ids(class_count: int) -> Sequence[str]:
    from torch_bridge import wordnet_ids as ids  # takes seconds, so not before it is needed

    return ids(class_count)


class FolderRun:
    """A command's `model` and `inputs`. Files and folder are checked before a model loads."""

    def __init__(
        self,
        data: DataOptions,
        run: RunOptions,
        source: ModelOptions,
        seed: int = 0,
        *,
        needs_labels: bool = False,
    ) -> None:
        share = Share(*Cluster.parse(run.cluster)[:2])
        self.plan = Plan(
            run.out, run.overwrite, run.figures, run.save_every, share, source.describe()
        )
        images, pixel_range = data.source(), parse_pixel_range(data.pixel_range)
        if run.out:
            RunFolder(run.out, share, run.overwrite)
        if skipped := [path.name for path in images.skipped]:
            console.print(
                f"Passing over {len(skipped)} file(s) that are not images: {some(skipped)}"
            )
        self.model = source.load().with_fit(getattr(run.fit, "value", None), pixel_range)
        self.inputs = images.inputs(
            self.model, data.selection(seed, needs_labels=needs_labels), wordnet_ids
        )
        self._introduce(f", sampled with seed {seed}" if data.limit else "")

    def _introduce(self, sampled: str) -> None:
        known = [item for item in self.inputs if item.label is not None]
        total, labels = self.model.class_count(), {item.label for item in known}
        present = (
            sorted(labels) if labels and all(isinstance(n, int) for n in labels) else range(total)
        )
        classes = class_list(
            [short_name(index, self.model.class_names) for index in present], total
        )
        if (task := self.model.head().task) != "softmax":
            classes = f"{task}, {total} output(s)" if task == "regression" else f"{task}, {classes}"
        introduce(
            f"{len(self.inputs):,}{sampled}", known[0].label_source if known else None, classes
        )

    def target(self, text: str | None, *, is_label: bool = False) -> Any:
        """--target as a class's index or name. A regression's label is its values."""
        classes = classes_of(self.model, wordnet_ids)
        if text is None:
            return None
        if is_label and classes.task == "regression":
            return [classes.label([text])]
        index = classes.index(text)
        is_name = not any(map(str.isdigit, text))
        return text if is_name else index

    def boxes(self, path: Path | None) -> BoxFile | None:
        return BoxFile(path, self.inputs, self.model) if path else None

    def execute(self, job: Job) -> Path:
        """Run the job. If any image cannot be done, finish the others and exit with code 1."""
        with ProgressBar(job.settings["command"]) as bar:
            watcher = _Watcher(bar)
            try:
                folder, statuses, lines = run_job(job, self.inputs, self.plan, watcher)
            except (KeyboardInterrupt, OSError):
                if watcher.folder and is_run_folder(watcher.folder):
                    how = " without --overwrite" * self.plan.overwrite
                    console.print(f"The same command{how} resumes in {watcher.folder}.")
                raise
        for line in lines or ():
            typer.echo(line)
        done = f"{statuses[OK]} of {len(self.inputs)} image(s) done"
        if lines is None:
            typer.echo(f"{done} so far in {folder}. The last host to finish writes the report.")
        else:
            typer.echo(f"{done}. Report: {folder / REPORT}")
        if statuses[OK] < statuses.total():
            raise typer.Exit(SOME_FAILED)
        return folder
