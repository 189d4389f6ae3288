"""`report.html`: one page that needs no network, with the run's rows as data for its gallery."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader

from jaxperturb.io.files import replacing
from jaxperturb.io.layout import PICTURES, REPORT
from jaxperturb.model.classes import short_name
from jaxperturb.runs.batches import COMMON_COLUMNS, FAILED, OK, UNREADABLE
from jaxperturb.runs.job import Job, Row, Summary
from jaxperturb.runs.journal import Record
from jaxperturb.viz.pictures import heat_map, panel_pitch
from jaxperturb.viz.wording import as_typed


def _cell(value: Any) -> Any:
    """With all its digits, so that the page sorts and filters as results.csv would."""
    return None if isinstance(value, float) and not isfinite(value) else value


def _class_of(row: Row, job: Job, shared_names: Collection[str]) -> str:
    """The class that the gallery files an image under. Two classes of one name stay two."""
    cells = (row.get(column) for column in ("label", "target", "prediction"))
    cell = next((cell for cell in cells if cell is not None), None)
    if cell is None or job.head.task == "regression":
        return ""
    return f"{name} (class {cell})" if (name := job.words(cell)) in shared_names else name


def _card(record: Record, job: Job, shared_names: Collection[str]) -> list[Any]:
    """In the order that report.js reads."""
    row = record["row"]
    verdict, caption = (
        (job.verdict(row), job.caption(row)) if row["status"] == OK else (row["status"], "")
    )
    figures = [path for path in record["files"] if path.startswith(f"{PICTURES}/")]
    name = _class_of(row, job, shared_names)
    return [verdict, name, caption, record["preview"], figures, *map(_cell, row.values())]


def write_report(
    folder: Path,
    job: Job,
    settings: Mapping[str, Any],
    summary: Summary,
    statuses: Counter[str],
    records: Iterable[Record],
) -> None:
    height, width, _ = settings["input_shape"]
    names = Counter(short_name(i, job.model.class_names) for i in range(job.model.class_count()))
    shared_names = {name for name, count in names.items() if count > 1}
    colours = (255 * heat_map(np.linspace(0, 1, 9))).round().astype(int).tolist()
    page = Environment(loader=PackageLoader("jaxperturb.runs"), autoescape=True).get_template(
        REPORT
    )
    chunks = page.generate(
        title=" ".join(filter(None, map(settings.get, ("command", "method")))),
        model=(settings["model"] or {}).get("model"),
        done=statuses[OK],
        total=statuses.total(),
        headline=job.headline(),
        summary=summary,
        as_typed=as_typed,
        colours=colours if job.shows_heat_maps else None,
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
        cards=(_card(record, job, shared_names) for record in records),
    )
    with (
        replacing(folder / REPORT) as path,
        open(path, "w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.writelines(chunks)
