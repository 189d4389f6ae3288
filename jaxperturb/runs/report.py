"""`report.html`: one page that needs no network, with the run's rows as data for its gallery."""

from collections import Counter
from collections.abc import Collection, Iterable
from math import isfinite
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader

from jaxperturb.io.files import replacing
from jaxperturb.io.layout import PICTURES, REPORT
from jaxperturb.model.classes import short_name
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.batches import COMMON_COLUMNS, FAILED, OK, UNREADABLE
from jaxperturb.runs.job import Job, Row, Summary
from jaxperturb.runs.journal import Record
from jaxperturb.runs.settings import RunSettings, run_title
from jaxperturb.types import Json
from jaxperturb.viz.pictures import heat_map, panel_pitch
from jaxperturb.viz.wording import as_typed

_COLOUR_BAR_STOPS = 9


def _cell(value: Json) -> Json:
    """Replace NaN and infinity, which JSON lacks, by None.

    Other numbers keep all their digits, so that the page sorts and filters as results.csv would.
    """
    return None if isinstance(value, float) and not isfinite(value) else value


def _repeated_class_names(model: Classifier) -> set[str]:
    """Return the names that several classes have, as ImageNet has two cranes."""
    counts = Counter(short_name(index, model.class_names) for index in range(model.class_count()))
    return {name for name, count in counts.items() if count > 1}


def _class_of(row: Row, job: Job, repeated_names: Collection[str]) -> str:
    """Name the class that the gallery files an image under. A repeated name gets its index."""
    cells = (row.get(column) for column in ("label", "target", "prediction"))
    cell = next((cell for cell in cells if cell is not None), None)
    if cell is None or job.head.task == "regression":
        return ""
    name = job.words(cell)
    return f"{name} (class {cell})" if name in repeated_names else name


def _card(record: Record, job: Job, repeated_names: Collection[str]) -> list[Json]:
    """Return the data of one image's card in the gallery, in the order that report.js reads."""
    row = record["row"]
    is_done = row["status"] == OK
    verdict = job.verdict(row) if is_done else row["status"]
    caption = job.caption(row) if is_done else ""
    figures = [path for path in record["files"] if path.startswith(f"{PICTURES}/")]
    class_name = _class_of(row, job, repeated_names)
    return [verdict, class_name, caption, record["preview"], figures, *map(_cell, row.values())]


def _colour_bar() -> list[list[int]]:
    """Return evenly spaced colours of the heat maps, as 8-bit RGB."""
    colours = heat_map(np.linspace(0, 1, _COLOUR_BAR_STOPS))
    return (255 * colours).round().astype(int).tolist()


def write_report(
    folder: Path,
    job: Job,
    settings: RunSettings,
    summary: Summary,
    statuses: Counter[str],
    records: Iterable[Record],
) -> None:
    """Write a finished run's report.html. The records are streamed, so they need not fit memory."""
    height, width, _ = settings["input_shape"]
    repeated_names = _repeated_class_names(job.model)
    templates = Environment(loader=PackageLoader("jaxperturb.runs"), autoescape=True)
    pieces = templates.get_template(REPORT).generate(
        title=run_title(settings),
        model=(settings["model"] or {}).get("model"),
        done=statuses[OK],
        total=statuses.total(),
        headline=job.headline(),
        summary=summary,
        as_typed=as_typed,
        colours=_colour_bar() if job.shows_heat_maps else None,
        settings=settings,
        legend=job.legend,
        layout={
            "columns": [*COMMON_COLUMNS, *job.columns],
            "verdicts": [UNREADABLE, FAILED, *job.verdicts],
            "scores": list(job.scores.items()),
            "pitch": panel_pitch(height, width),
            "figures": settings["figures"],
            "drawsFigures": settings["command"] != "evaluate",
            "aspect": width / height,
        },
        cards=(_card(record, job, repeated_names) for record in records),
    )
    with (
        replacing(folder / REPORT) as path,
        open(path, "w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.writelines(pieces)
