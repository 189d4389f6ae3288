"""Measures the rows of docs/speed.md, and rewrites its tables and its chart.

Each row is kept in --out, so the same command resumes where it stopped.
"""

import argparse
import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import nn

from benchmarks.case import OURS
from benchmarks.measure import match_frameworks, measure
from benchmarks.tables import markdown
from benchmarks.workload import Workload
from jaxperturb.runs.run_folder import write_json
from jaxperturb.types import Json
from jaxperturb.viz.plots import render
from torch_bridge.reference.networks import network

RESNET = "resnet18.a1_in1k"
DOCS = Path(__file__).parents[1] / "docs"


def lenet() -> nn.Module:
    """Build the model of the LeNet row, which `torch_bridge.load` finds by this name."""
    return network("lenet", (28, 28, 1), 10)


class Row(NamedTuple):
    """One row of a table. Its `steps` and `images` are chosen to keep a call to a few seconds."""

    title: str
    case: str = "pixel-mask"
    model: str = RESNET
    steps: int | None = None
    images: int | None = None
    size: tuple[int, ...] | None = None


MODELS = [
    Row("ResNet-18", steps=5),
    Row("ResNet-50", model="resnet50.a1_in1k", steps=2),
    Row("VGG16", model="torchvision:vgg16", steps=1),
    Row("MobileNetV3-Small", model="mobilenetv3_small_100", steps=20),
    Row("LeNet", model="benchmarks.table:lenet", steps=500, size=(28, 28, 1)),
    Row("ConvNeXt-T", model="convnext_tiny", steps=1),
    Row("ViT-B/16", model="vit_base_patch16_224", steps=1),
]
SIZES = [
    Row("ResNet-18 at 160²", steps=8, size=(160, 160)),
    Row("ResNet-18 at 299²", steps=3, size=(299, 299)),
    Row("ResNet-18 at 320×224", steps=3, size=(320, 224)),
]
METHODS = [
    Row("Grad-CAM, 1 image", "grad-cam"),
    Row("Grad-CAM, 16 images", "grad-cam-batch"),
    Row("Meaningful, 1 image", "meaningful", steps=40),
    Row("Meaningful, 8 images", "meaningful-batch", steps=8),
    Row("PixelMask, 8 images", "pixel-mask-batch", steps=4),
    Row("PGD, 1 image", "pgd-full", images=1),
    Row("PGD, 8 images", "pgd-full", steps=20, images=8),
    Row("APGD, 8 images", "apgd", steps=20),
    Row("Fooling, 1 image", "fool", images=1),
    Row("Fooling, 8 images", "fool", steps=20),
    Row("Patch training, 4 images a step", "patch"),
    Row("Locating a patch, 32 images", "locate-patch"),
]


def measured(row: Row, folder: Path, repeats: int) -> dict[str, Json]:
    """Read a row's figures from `folder`, after measuring them if they are not there."""
    path = folder / f"{re.sub(r'[^0-9A-Za-z]+', '-', row.title)}.json"
    if not path.exists():
        torch.compiler.reset()
        is_random = not row.model.endswith("_in1k")
        workload = Workload(row.model, is_random, row.size, count=row.images, steps=row.steps)
        result = measure(
            row.case,
            workload,
            repeats=repeats,
            skip=(),
            first_calls=row in MODELS,
            arithmetic=row not in METHODS,
        )
        folder.mkdir(parents=True, exist_ok=True)
        write_json(path, result)
        print(row.title, result["ratios"], flush=True)
    return json.loads(path.read_bytes())


def _speed_cells(result: dict[str, Json]) -> list[str]:
    ratios = result["ratios"]
    ours = result["contenders"][OURS]["milliseconds_per_unit"]
    tuned = f"{ratios['tuned']:.2f}x ({result['baselines']['tuned']})"
    return [f"{ours:.3g}", f"{ratios['plain']:.2f}x", tuned]


def _first_call_cell(figures: dict[str, float]) -> str:
    return f"{figures['first_call_seconds']:.1f} s, {figures['peak_megabytes'] / 1024:.1f} GB"


def _peers_cell(result: dict[str, Json]) -> str:
    return ", ".join(
        f"{ratio:.2f}x {name}"
        for name, ratio in result["ratios"].items()
        if name not in ("plain", "tuned")
    )


def _efficiency_cells(result: dict[str, Json]) -> list[str]:
    floor = result["floor"]
    ours = result["contenders"][OURS]["milliseconds_per_unit"]
    return [f"{floor:.3g}", f"{floor / ours:.0%}", f"{result['in_products']:.0%}"]


def tables(results: dict[Row, dict[str, Json]]) -> dict[str, str]:
    """Format the page's tables as Markdown, under the names of their markers."""
    speed_header = "ms", "Against plain", "Against tuned"
    models = [
        [row.title, *_speed_cells(results[row]), *_efficiency_cells(results[row])]
        for row in MODELS + SIZES
    ]
    first_calls = [
        [
            row.title,
            *(_first_call_cell(results[row]["contenders"][name]) for name in (OURS, "plain")),
        ]
        for row in MODELS
    ]
    methods = [
        [row.title, *_speed_cells(results[row]), _peers_cell(results[row])] for row in METHODS
    ]
    return {
        "models": markdown(["Model", *speed_header, "Floor, ms", "Of peak", "In products"], models),
        "first calls": markdown(["Model", OURS, "plain"], first_calls),
        "methods": markdown(["Job", *speed_header, "Against peers"], methods),
    }


def chart(results: dict[Row, dict[str, Json]]) -> Figure:
    """Draw a pair of bars for each row: the speed-up over plain and over tuned PyTorch."""
    figure = Figure((8, 1 + 0.36 * len(results)), dpi=100, layout="constrained")
    axes = figure.subplots()
    for shift, name, colour in ((-0.2, "plain", "#9ecae9"), (0.2, "tuned", "#2f5f96")):
        places = [place + shift for place in range(len(results))]
        ratios = [result["ratios"][name] for result in results.values()]
        bars = axes.barh(places, ratios, 0.4, color=colour, label=f"against {name} PyTorch")
        axes.bar_label(bars, fmt="%.2fx", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(results)), [row.title for row in results])
    axes.set(xlabel="times as fast, for the same work", ylim=(len(results) - 0.4, -0.6))
    axes.margins(x=0.08)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def rewritten(page: str, blocks: dict[str, str]) -> str:
    """Return the page with each block between its `<!-- NAME -->` and the next `<!-- end -->`."""
    for name, block in blocks.items():
        marker = f"<!-- {name} -->\n"
        before, rest = page.split(marker)
        after = rest[rest.index("<!-- end -->") :]
        page = before + marker + block + after
    return page


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.table", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/speed"))
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    match_frameworks()
    results = {row: measured(row, options.out, options.repeats) for row in MODELS + SIZES + METHODS}
    page = DOCS / "speed.md"
    page.write_text(rewritten(page.read_text("utf-8"), tables(results)), "utf-8")
    render(chart(results)).save(DOCS / "images/speed.png")


if __name__ == "__main__":
    main()
