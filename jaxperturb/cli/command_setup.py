"""The steps that commands share, from their options to a finished run folder."""

from collections.abc import Sequence
from pathlib import Path

import typer

from jaxperturb.checks import some
from jaxperturb.cli.cluster import Cluster
from jaxperturb.cli.data_options import DataOptions, parse_pixel_range
from jaxperturb.cli.introduction import class_list, introduce
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.run_options import RunOptions
from jaxperturb.cli.terminal import SOME_FAILED, ProgressBar, as_options, console
from jaxperturb.cli.trace_cache import cache_traces
from jaxperturb.io.inputs import Input
from jaxperturb.io.layout import REPORT, is_run_folder
from jaxperturb.model.classes import short_name
from jaxperturb.runs.batches import OK, Failure
from jaxperturb.runs.boxes import BoxFile
from jaxperturb.runs.job import Job
from jaxperturb.runs.run_folder import HostRank, check_destination
from jaxperturb.runs.runner import Observer, Plan, run_job
from jaxperturb.runs.sources import classes_of


class _TerminalObserver(Observer):
    """Shows a run's progress and failures. `folder` is None until the run has begun."""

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
        console.print(f"{item.path} is left out: {as_options(failure.error)}", style="red")


def wordnet_ids(class_count: int) -> Sequence[str]:
    """Return the WordNet ids of ImageNet's classes."""
    from torch_bridge import wordnet_ids as ids  # takes seconds, so not before it is needed

    return ids(class_count)


class CommandSetup:
    """Loads a command's model and inputs from its options, and then runs a job on them.

    The input files and the output folder are checked first, since a model takes long to load.

    Attributes:
        model: The classifier, set to read files as the options say.
        inputs: The selected images, with their labels.
        plan: Where and how the job will run.
    """

    def __init__(
        self,
        data: DataOptions,
        run: RunOptions,
        source: ModelOptions,
        seed: int = 0,
        *,
        needs_labels: bool = False,
    ) -> None:
        cluster = Cluster.parse(run.cluster)
        share = HostRank(cluster.rank, cluster.hosts)
        self.plan = Plan(
            run.out, run.overwrite, run.figures, run.save_every, share, source.describe()
        )
        images = data.source()
        pixel_range = parse_pixel_range(data.pixel_range)
        if run.out:
            check_destination(run.out, share, run.overwrite)
        if skipped := [path.name for path in images.skipped]:
            console.print(
                f"Passing over {len(skipped)} file(s) that are not images: {some(skipped)}"
            )
        cache_traces()
        self.model = source.load().with_fit(run.fit.value if run.fit else None, pixel_range)
        selection = data.selection(seed, needs_labels=needs_labels)
        self.inputs = images.inputs(self.model, selection, wordnet_ids)

        sampling = f", sampled with seed {seed}" if data.limit else ""
        label_sources = (item.label_source for item in self.inputs if item.label is not None)
        introduce(f"{len(self.inputs):,}{sampling}", next(label_sources, None), self._classes())

    def _classes(self) -> str:
        """Describe the classes that the labels name, or all of them if the labels name none."""
        total = self.model.class_count()
        task = self.model.head().task
        if task == "regression":
            return f"{task}, {total} output(s)"
        present = {item.label for item in self.inputs if isinstance(item.label, int)}
        indices = sorted(present) if present else range(total)
        names = [short_name(index, self.model.class_names) for index in indices]
        classes = class_list(names, total)
        return classes if task == "softmax" else f"{task}, {classes}"

    def target(self, text: str | None) -> int | str | None:
        """Check --target, and return it as a class's index or name."""
        if text is None:
            return None
        index = classes_of(self.model, wordnet_ids).index(text)
        # A name is kept, so that summaries can repeat it. Text with digits may be an id.
        has_digits = any(character.isdigit() for character in text)
        return index if has_digits else text

    def label(self, text: str | None) -> int | str | list | None:
        """Check --target as a whole answer. For a regression that is one row of values."""
        if text is not None and self.model.head().task == "regression":
            return [classes_of(self.model, wordnet_ids).label([text])]
        return self.target(text)

    def boxes(self, path: Path | None) -> BoxFile | None:
        """Read --boxes for the inputs, if it was given."""
        return BoxFile(path, self.inputs, self.model) if path else None

    def execute(self, job: Job) -> Path:
        """Run the job, print its summary, and return the run folder.

        If any image cannot be done, finish the others and exit with code 1.
        """
        with ProgressBar(job.settings["command"]) as bar:
            observer = _TerminalObserver(bar)
            try:
                folder, statuses, summary_lines = run_job(job, self.inputs, self.plan, observer)
            except (KeyboardInterrupt, OSError):
                if observer.folder and is_run_folder(observer.folder):
                    change = " without --overwrite" if self.plan.overwrite else ""
                    console.print(f"The same command{change} resumes in {observer.folder}.")
                raise
        done = f"{statuses[OK]} of {len(self.inputs)} image(s) done"
        if summary_lines is None:
            typer.echo(f"{done} so far in {folder}. The last host to finish writes the report.")
        else:
            for line in summary_lines:
                typer.echo(as_options(line))
            typer.echo(f"{done}. Report: {folder / REPORT}")
        if statuses[OK] < statuses.total():
            raise typer.Exit(SOME_FAILED)
        return folder
