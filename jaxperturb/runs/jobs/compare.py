"""What `jaxperturb explain` computes and saves for several methods."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from jaxperturb.engine.result import SHOWN_IMAGES
from jaxperturb.engine.settings import Settings
from jaxperturb.explain.comparison import (
    BASELINES,
    CHECKED_IMAGES,
    Comparison,
    compare_methods,
    find_explainer,
    unique_names,
)
from jaxperturb.explain.score_tables import LIKENESS, interval_of, markdown, score_rows
from jaxperturb.explain.scores import SCORES
from jaxperturb.io import layout
from jaxperturb.io.files import replacing
from jaxperturb.io.inputs import Input
from jaxperturb.io.tables import write_table
from jaxperturb.model.classes import class_name
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.boxes import BoxFile
from jaxperturb.runs.job import Job, Outcome, Row, Summary, all_settings, ids_of
from jaxperturb.runs.jobs.explain import chosen_targets
from jaxperturb.runs.method_record import method_record
from jaxperturb.types import Progress
from jaxperturb.viz import panels, pictures

_COLUMNS = (*SCORES, LIKENESS)


class CompareJob(Job):
    """Runs `compare_methods`. Each of the `settings` goes to every method that has it."""

    verdicts = ("compared",)
    shows_heat_maps = True
    legend = "Each image, and what each method shows."

    def __init__(
        self,
        model: Classifier,
        names: Sequence[str],
        inputs: Sequence[Input],
        seed: int,
        settings: Settings,
        target: int | str | None,
        boxes: BoxFile | None,
    ) -> None:
        super().__init__(model)
        self.boxes = boxes
        self.scores = {}
        self.columns = "target", "target_name", self.head.quantity
        self.checked = {item.name for item in inputs[:CHECKED_IMAGES]}
        declared = {name: find_explainer(name) for name in unique_names(names)}
        for name in settings:
            if not any(method.has_setting(name) for method in declared.values()):
                raise ValueError(f"`{name}` is not a setting of {' or '.join(names)}.")
        if target is not None:
            model.check_targets("`target`", target, (1, *self.image_shape))
        self.methods, records = {}, {}
        for name, method in declared.items():
            own = {key: value for key, value in settings.items() if method.has_setting(key)}
            options = all_settings(method, self.image_shape, own | method.bound)
            self.methods[name] = partial(method.function, **options)
            records[name] = method_record(method, options)
        self.settings = {
            "command": "compare",
            "method": ",".join(names),
            "methods": records,
            "target": target,
            "seed": seed,
            "boxes": boxes.fingerprint if boxes else None,
        }

    def headline(self) -> str:
        return f"A comparison of {', '.join(self.methods)}."

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        found = compare_methods(
            self.model,
            images,
            self.methods,
            chosen_targets(self, images, self.labels(inputs)),
            boxes=self.boxes.fitted(inputs) if self.boxes else None,
            random_weights=sum(item.name in self.checked for item in inputs),
            key=self.settings["seed"],
            ids=ids_of(inputs),
            progress=progress,
        )
        return lambda row: self._outcome(found[row])

    def _outcome(self, found: Comparison) -> Outcome:
        first, shown = found.explanations[found.names[0]], panels.comparison_panels(found)
        name = class_name(int(first.targets), self.model.class_names)
        row = dict(zip(self.columns, (first.targets, name, first.probability), strict=True))
        details = [
            {"method": method, **{s: value for s, value in own.items() if not np.isnan(value)}}
            for method, own in found.values().items()
        ]
        arrays = {"saliency": np.stack([found.explanations[n].saliency for n in self.methods])}
        copies = {f"panel_{number}": panel.pixels for number, panel in enumerate(shown)}
        copies["has_colour_bar"] = np.array([panel.is_heat_map for panel in shown])

        def figures() -> Mapping[str, Image.Image]:
            return {"figure": pictures.side_by_side(shown)}

        preview = [pictures.small(panel.pixels) for panel in shown]
        return Outcome(row, preview, figures, arrays, copies, details=details)

    def caption(self, row: Row) -> str:
        return self.head.caption(row["target"], row[self.head.quantity], self.model.class_names)

    def _save_figure(self, folder: Path, rows: Sequence[Row]) -> bool:
        """Draw these images together, if they were saved with their pictures."""
        from jaxperturb.viz.plots import panel_plot  # Matplotlib takes half a second to import

        shown = []
        for row in rows:
            with np.load(folder / layout.ARRAYS / f"{row['name']}.npz") as saved:
                if "has_colour_bar" in saved:
                    titles = self.caption(row), *self.methods
                    pixels = (saved[f"panel_{number}"] for number in range(len(titles)))
                    shown.append([*map(pictures.Panel, titles, pixels, saved["has_colour_bar"])])
        if shown:
            figure = panel_plot(panels.comparison_rows(shown))
            for name in layout.COMPARISON_FIGURES:
                with replacing(folder / name) as path:
                    # Without a date, the same run gives the same file.
                    figure.savefig(path, format=name[-3:], metadata={"CreationDate": None})
        return bool(shown)

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        rows = list(rows)
        lines = [
            {"file": r["file"], "name": r["name"], **line} for r in rows for line in r["details"]
        ]
        write_table(folder / layout.COMPARISON_TABLE, ["file", "name", "method", *_COLUMNS], lines)
        values = {
            method: {
                s: np.array([r["details"][place].get(s) for r in rows], float) for s in _COLUMNS
            }
            for place, method in enumerate([*self.methods, *BASELINES])
        }
        first = next(iter(self.methods))
        means, differences = score_rows(values), score_rows(values, reference=first)
        with replacing(folder / layout.COMPARISON_TEXT) as path:
            path.write_text(f"{markdown(means)}\n\n{markdown(differences)}\n", "utf-8")
        numbers = {
            method: {s: interval_of(s, own[s]).value for s in own if not np.isnan(own[s]).all()}
            for method, own in values.items()
        }
        has_figure = self._save_figure(folder, rows[:SHOWN_IMAGES])
        sentences = [
            "The table has means with 95% intervals, and medians for conciseness.",
            f"{layout.COMPARISON_TEXT} also has each method's paired difference from {first}.",
        ]
        # With a row for each score, the table fits a terminal.
        by_score = [list(column) for column in zip(*means, strict=True)]
        plots = layout.COMPARISON_FIGURES[:1] if has_figure else ()
        return Summary(sentences, {"scores": numbers}, plots, by_score)
