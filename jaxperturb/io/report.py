"""`report.html`: one page that needs no network, with the run's rows as data for its gallery."""

from collections import Counter
from collections.abc import Iterable, Mapping
from math import isfinite
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from jaxperturb.classes import short_name
from jaxperturb.io.batches import COMMON_COLUMNS, FAILED, OK, UNREADABLE
from jaxperturb.io.files import replacing
from jaxperturb.io.job import Job, Summary
from jaxperturb.io.journal import Record
from jaxperturb.io.run_folder import PICTURES, REPORT


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.4g}") if isfinite(value) else None
    return value


def _card(record: Record, job: Job) -> list[Any]:
    """In the order that report.js reads."""
    row = record["row"]
    verdict = job.verdict(row) if row["status"] == OK else row["status"]
    classes = [row.get(column) for column in ("label", "target", "prediction")]
    index = next((index for index in classes if index is not None), None)
    name = "" if index is None else short_name(index, job.model.class_names)
    figures = [path for path in record["files"] if path.startswith(f"{PICTURES}/")]
    return [verdict, name, record["preview"], figures, *map(_cell, row.values())]


def write_report(
    folder: Path,
    job: Job,
    settings: Mapping[str, Any],
    summary: Summary,
    statuses: Counter[str],
    records: Iterable[Record],
) -> None:
    height, width, _ = settings["input_shape"]
    page = Environment(loader=PackageLoader("jaxperturb.io"), autoescape=True).get_template(REPORT)
    chunks = page.generate(
        title=" ".join(filter(None, map(settings.get, ("command", "method")))),
        model=(settings["model"] or {}).get("model"),
        done=statuses[OK],
        total=statuses.total(),
        summary=summary,
        settings=settings,
        legend=job.legend,
        layout={
            "columns": [*COMMON_COLUMNS, *job.columns],
            "verdicts": [UNREADABLE, FAILED, *job.verdicts],
            "scores": job.scores,
            "aspect": width / height,
        },
        cards=(_card(record, job) for record in records),
    )
    with (
        replacing(folder / REPORT) as path,
        open(path, "w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.writelines(chunks)
