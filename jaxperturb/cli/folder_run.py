"""A command's way from its arguments to a finished run folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from jaxperturb.classifier import Classifier
from jaxperturb.cli.cluster import Cluster
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import RunOptions
from jaxperturb.cli.terminal import SOME_FAILED, ProgressBar, console
from jaxperturb.io.batches import OK, Failure
from jaxperturb.io.boxes import BoxFile
from jaxperturb.io.inputs import Input, find_inputs
from jaxperturb.io.job import Job
from jaxperturb.io.labels import Classes, labelled
from jaxperturb.io.run_folder import REPORT, RunFolder, Share, is_run_folder
from jaxperturb.io.runner import Observer, Plan, run_job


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


def _wordnet_ids(class_count: int) -> Sequence[str]:
    from torch_bridge import wordnet_ids  # takes seconds, so not before it is needed

    return wordnet_ids(class_count)


class FolderRun:
    """The inputs and the folder are checked before the slow work of loading a model."""

    def __init__(self, paths: Sequence[Path], run: RunOptions, source: ModelOptions) -> None:
        self.fit: Any = getattr(run.fit, "value", None)
        share, described = Share(*Cluster.parse(run.cluster)[:2]), source.describe()
        self.plan = Plan(
            run.out, run.overwrite, self.fit, run.figures, run.save_every, share, described
        )
        self.inputs, skipped = find_inputs(paths) if paths else ([], [])
        if run.out:
            RunFolder(run.out, share, run.overwrite)
        if skipped:
            names = ", ".join(path.name for path in skipped[:5]) + ", ..." * (len(skipped) > 5)
            console.print(f"Passing over {len(skipped)} file(s) that are not images: {names}")

    def label(self, model: Classifier, labels: str | None, column: str | None) -> None:
        if labels:
            classes = Classes(model.class_count(), model.class_names, _wordnet_ids)
            self.inputs = labelled(self.inputs, classes, labels, column)

    def boxes(self, path: Path | None) -> BoxFile | None:
        return BoxFile(path, self.inputs, self.fit) if path else None

    def execute(self, job: Job) -> Path:
        """Run the job. If any image cannot be done, finish the others and exit with code 1."""
        with ProgressBar(job.settings["command"]) as bar:
            watcher = _Watcher(bar)
            try:
                folder, statuses, lines = run_job(job, self.inputs, self.plan, watcher)
            except (KeyboardInterrupt, OSError):
                if watcher.folder and is_run_folder(watcher.folder):
                    how = " without --overwrite" * self.plan.overwrite
                    console.print(f"The same command{how} goes on in {watcher.folder}.")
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
