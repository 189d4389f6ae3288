"""Measures the rows of docs/speed.md, and rewrites its tables and its chart.

Each row is kept in --out, so the same command resumes where it stopped.
"""

import argparse
import json
import re
from collections.abc import Callable, Collection
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import nn

from benchmarks import commands, first_result
from benchmarks.case import OURS
from benchmarks.forward import ONNX_RUNTIME
from benchmarks.measure import match_frameworks, measure
from benchmarks.tables import markdown
from benchmarks.workload import Workload
from jaxperturb.io.files import write_json
from jaxperturb.ops.cpu.features import has_avx512
from jaxperturb.runtime.threads import usable_cores
from jaxperturb.types import Json
from jaxperturb.viz.plots import render
from torch_bridge.reference.networks import network

RESNET = "resnet18.a1_in1k"
DOCS = Path(__file__).parents[1] / "docs"
SPEED_HEADER = "ms", "Against plain", "Against tuned"
EFFICIENCY_HEADER = "Floor, ms", "Of peak", "In products"
# Compiling takes minutes for each model, and channels-last has BatchNorm folded too.
SKIPPED_FORMS = "folded", "compiled"
FAMILIES = {
    "ResNet-18": RESNET,
    "ResNet-50": "resnet50.a1_in1k",
    "ResNeXt-50": "torchvision:resnext50_32x4d",
    "RegNetY-400MF": "torchvision:regnet_y_400mf",
    "EfficientNet-B0": "torchvision:efficientnet_b0",
    "MobileNetV3-Large": "torchvision:mobilenet_v3_large",
    "DenseNet-121": "torchvision:densenet121",
    "VGG11": "torchvision:vgg11",
    "ConvNeXt-T": "torchvision:convnext_tiny",
    "ViT-S/16": "vit_small_patch16_224",
}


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


class Figures:
    """Measures what a table needs, unless it is in the folder already."""

    def __init__(self, folder: Path, repeats: int) -> None:
        self.folder = folder
        self.repeats = repeats
        folder.mkdir(parents=True, exist_ok=True)

    def kept(self, title: str, measure_now: Callable[[], Json]) -> Json:
        path = self.folder / f"{re.sub(r'[^0-9A-Za-z]+', '-', title)}.json"
        if not path.exists():
            write_json(path, measure_now())
            print(title, flush=True)
        return json.loads(path.read_bytes())

    def of(self, row: Row, skip: Collection[str] = ()) -> dict[str, Json]:
        def measure_now() -> Json:
            torch.compiler.reset()
            is_random = not row.model.endswith("_in1k")
            workload = Workload(row.model, is_random, row.size, count=row.images, steps=row.steps)
            return measure(
                row.case,
                workload,
                repeats=self.repeats,
                skip=skip,
                first_calls=row in MODELS,
                arithmetic=row not in METHODS,
            )

        return self.kept(f"{row.case} {row.title}", measure_now)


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


def _efficiency_cells(result: dict[str, Json], passes: float = 1) -> list[str]:
    """`passes` is how much of a forward and backward pass a unit of the case is."""
    floor = passes * result["floor"]
    ours = result["contenders"][OURS]["milliseconds_per_unit"]
    return [f"{floor:.3g}", f"{floor / ours:.0%}", f"{result['in_products']:.0%}"]


def models(figures: Figures) -> dict[str, str]:
    results = {row: figures.of(row) for row in MODELS + SIZES}
    render(chart(results)).save(DOCS / "images/speed.png")
    speeds = [
        [row.title, *_speed_cells(result), *_efficiency_cells(result)]
        for row, result in results.items()
    ]
    first_calls = [
        [row.title, *(_first_call_cell(results[row]["contenders"][n]) for n in (OURS, "plain"))]
        for row in MODELS
    ]
    return {
        "models": markdown(["Model", *SPEED_HEADER, *EFFICIENCY_HEADER], speeds),
        "first calls": markdown(["Model", OURS, "plain"], first_calls),
    }


def methods(figures: Figures) -> dict[str, str]:
    results = {row.title: figures.of(row) for row in METHODS}
    rows = [[title, *_speed_cells(found), _peers_cell(found)] for title, found in results.items()]
    return {"methods": markdown(["Job", *SPEED_HEADER, "Against peers"], rows)}


def forward(figures: Figures) -> dict[str, str]:
    rows = []
    for title, model in FAMILIES.items():
        result = figures.of(Row(title, "forward", model), skip=SKIPPED_FORMS)
        peer = f"{result['ratios'][ONNX_RUNTIME]:.2f}x"
        rows.append([title, *_speed_cells(result), peer, f"{result['in_products']:.0%}"])
    header = "Model", *SPEED_HEADER, "Against ONNX Runtime", "In products"
    return {"forward": markdown(header, rows)}


def gradients(figures: Figures) -> dict[str, str]:
    rows = []
    for title, model in FAMILIES.items():
        result = figures.of(Row(title, "gradient", model), skip=SKIPPED_FORMS)
        # Its three steps come with one more forward pass.
        rows.append([title, *_speed_cells(result), *_efficiency_cells(result, 3.5 / 3)])
    return {"gradients": markdown(["Model", *SPEED_HEADER, *EFFICIENCY_HEADER], rows)}


def every_method(figures: Figures) -> dict[str, str]:
    blocks = {}
    for setup in commands.SETUPS:
        rows = []
        for command in commands.methods():
            title = f"{command} at {setup.side}"
            seconds = figures.kept(title, partial(commands.time_method, command, setup))
            rows.append([f"`{command}`", *(f"{time:.3g}" for time in seconds)])
        header = "Command", "1 image: call", "first", "again", f"{setup.many} images: call", "first"
        blocks[f"every method at {setup.side}"] = markdown(header, rows)
    return blocks


def first_results(figures: Figures) -> dict[str, str]:
    rows = []
    for method in first_result.COMMANDS:
        medians = partial(first_result.medians, method, RESNET, figures.repeats)
        theirs, *ours = figures.kept(f"first {method}", medians)
        cells = [f"{seconds:.1f} s ({seconds / theirs:.2f})" for seconds in ours]
        rows.append([f"`{method}`", f"{theirs:.1f} s", *cells])
    return {"first result": markdown(["Method", "PyTorch", "Empty cache", "Repeated"], rows)}


# Each gives Markdown tables, under the names of their markers in the page.
TABLES = {
    "models": models,
    "methods": methods,
    "forward": forward,
    "gradients": gradients,
    "every-method": every_method,
    "first-result": first_results,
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


def machine() -> str:
    """Say what the tables are measured on, in a line to stand under each."""
    vectors = "with" if has_avx512() else "without"
    return (
        f"\nMeasured on {usable_cores()} cores {vectors} AVX-512, with JAX {version('jax')} and "
        f"torch {version('torch')}.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.table", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--out", type=Path, default=Path("runs/speed"))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    match_frameworks()
    figures, page = Figures(options.out, options.repeats), DOCS / "speed.md"
    for name in options.tables:
        blocks = {marker: table + machine() for marker, table in TABLES[name](figures).items()}
        page.write_text(rewritten(page.read_text("utf-8"), blocks), "utf-8")


if __name__ == "__main__":
    main()
