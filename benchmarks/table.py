"""Measures the rows of docs/speed.md, and rewrites its tables and its chart.

Each row is kept in --out, so the same command goes on where it stopped.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import nn

from benchmarks.case import OURS
from benchmarks.measure import match_frameworks, measure
from benchmarks.tables import markdown
from benchmarks.workload import Workload
from jaxperturb.runs.run_folder import write_json
from jaxperturb.viz.plots import render
from torch_bridge.reference.networks import network

RESNET = "resnet18.a1_in1k"
DOCS = Path(__file__).parents[1] / "docs"


def lenet() -> nn.Module:
    return network("lenet", (28, 28, 1), 10)


class Row(NamedTuple):
    """`steps` and `images` keep a call to a few seconds."""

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


def measured(row: Row, folder: Path, repeats: int) -> dict[str, Any]:
    path = folder / f"{re.sub(r'[^0-9A-Za-z]+', '-', row.title)}.json"
    if not path.exists():
        torch.compiler.reset()
        is_random = not row.model.endswith("_in1k")
        workload = Workload(row.model, is_random, row.size, count=row.images, steps=row.steps)
        options: dict[str, Any] = {"first_calls": row in MODELS, "arithmetic": row not in METHODS}
        result = measure(row.case, workload, repeats=repeats, skip=(), **options)
        folder.mkdir(parents=True, exist_ok=True)
        write_json(path, result)
        print(row.title, result["ratios"], flush=True)
    return json.loads(path.read_bytes())


def _ratios(result: dict[str, Any]) -> list[str]:
    ratios, ours = result["ratios"], result["contenders"][OURS]["milliseconds_per_unit"]
    tuned = f"{ratios['tuned']:.2f}x ({result['baselines']['tuned']})"
    return [f"{ours:.3g}", f"{ratios['plain']:.2f}x", tuned]


def _first_call(figures: dict[str, float]) -> str:
    return f"{figures['first_call_seconds']:.1f} s, {figures['peak_megabytes'] / 1024:.1f} GB"


def _peers(result: dict[str, Any]) -> str:
    peers = {name: r for name, r in result["ratios"].items() if name not in ("plain", "tuned")}
    return ", ".join(f"{ratio:.2f}x {name}" for name, ratio in peers.items())


def tables(results: dict[Row, dict[str, Any]]) -> dict[str, str]:
    def arithmetic(result: dict[str, Any]) -> list[str]:
        floor, ours = result["floor"], result["contenders"][OURS]["milliseconds_per_unit"]
        return [f"{floor:.3g}", f"{floor / ours:.0%}", f"{result['in_products']:.0%}"]

    against = "ms", "Against plain", "Against tuned"
    models = [[r.title, *_ratios(results[r]), *arithmetic(results[r])] for r in MODELS + SIZES]
    first_calls = [
        [row.title, *(_first_call(results[row]["contenders"][name]) for name in (OURS, "plain"))]
        for row in MODELS
    ]
    methods = [[row.title, *_ratios(results[row]), _peers(results[row])] for row in METHODS]
    return {
        "models": markdown(["Model", *against, "Floor, ms", "Of peak", "In products"], models),
        "first calls": markdown(["Model", OURS, "plain"], first_calls),
        "methods": markdown(["Job", *against, "Against peers"], methods),
    }


def chart(results: dict[Row, dict[str, Any]]) -> Figure:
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
    """Each block goes between `<!-- NAME -->` and `<!-- end -->`."""
    for name, block in blocks.items():
        head, rest = page.split(f"<!-- {name} -->\n")
        page = f"{head}<!-- {name} -->\n{block}{rest[rest.index('<!-- end -->') :]}"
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
