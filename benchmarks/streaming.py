"""Long runs: throughput beside the bare methods, and time and memory as the images grow."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.measure import timed
from benchmarks.tables import print_table
from jaxperturb.io.inputs import find_inputs
from jaxperturb.io.layout import DEFAULT_FIGURES
from jaxperturb.types import AnyArray

# Each timed sample draws figures for the same fraction of its images as a run this long would.
LONG_RUN = 50_000
WARM_UP_IMAGES = 64


class Command(NamedTuple):
    """A command's method, and how many images to time it on.

    `settings` are those that the command passes by itself, which the bare method then needs too.
    """

    method: Callable[..., Any]
    images: int
    settings: Mapping[str, object] = {}


COMMANDS = {
    "explain": Command(jp.meaningful_perturbation, 24),
    "explain --method grad-cam": Command(jp.grad_cam, 768),
    "attack": Command(jp.pgd, 384, {"quantize": True}),
    "evaluate": Command(jp.robustness, 512),
    "defend": Command(jp.remove_patch, 1024),
}


def copies(photographs: list[Path], count: int, folder: Path) -> list[Path]:
    """Fill a new folder with `count` links to the photographs, and return the links."""
    folder.mkdir()
    links = [folder / f"{number:06}.jpg" for number in range(count)]
    for link, target in zip(links, islice(cycle(photographs), count), strict=True):
        link.symlink_to(target.absolute())
    return links


def throughput(
    model: jp.Classifier, command: Command, files: list[Path], repeats: int
) -> list[str]:
    """Time a method on arrays and through `run_files`, and return the cells of its row.

    The times are milliseconds per image in the best round, since the first round compiles.
    """
    folder = files[0].parent
    images = jp.load_images(files, model)
    ids = [item.id for item in find_inputs([folder])[0]]
    arrays: list[AnyArray] = [images]
    options: dict[str, Any] = {"figures": round(len(files) * DEFAULT_FIGURES / LONG_RUN)}
    if command.method is jp.robustness:  # it needs labels, so it gets the model's predictions
        labels = model(images).argmax(1)
        arrays.append(labels)
        lines = [f"{file.name},{label}\n" for file, label in zip(files, labels, strict=True)]
        options["labels"] = folder.with_suffix(".csv")
        options["labels"].write_text("".join(lines))

    def bare() -> object:
        return command.method(model, *arrays, ids=ids, **command.settings)

    def stream() -> None:
        jp.run_files(command.method, model, folder, f"{folder}-run", overwrite=True, **options)

    def milliseconds(call: Callable[[], object]) -> float:
        return 1000 * timed(call)[0] / len(files)

    rounds = [(milliseconds(bare), milliseconds(stream)) for _ in range(repeats)]
    alone, streamed = map(min, zip(*rounds, strict=True))
    return [f"{len(files)}", f"{alone:.1f}", f"{streamed:.1f}", f"{alone / streamed:.0%}"]


def whole_command(*arguments: object) -> tuple[float, float]:
    """Run `jaxperturb` with these arguments, and return its seconds and its peak megabytes."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "jaxperturb", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    peak_kilobytes = 0
    while process.poll() is None:
        # The child's `ru_maxrss` would start from this process's peak, so /proc is read instead.
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        for line in lines:
            if line.startswith("VmHWM"):
                peak_kilobytes = max(peak_kilobytes, int(line.split()[1]))
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, peak_kilobytes / 1024


def growth(photographs: list[Path], count: int, model_name: str, scratch: Path) -> list[str]:
    """Run the Grad-CAM command on `count` images, and return the cells of its row."""
    folder = scratch / str(count)
    copies(photographs, count, folder)
    seconds, megabytes = whole_command(
        "explain", "--method", "grad-cam", "--model", model_name, folder, "--out", f"{folder}-run"
    )
    return [f"{count:,}", f"{seconds:.1f} s", f"{megabytes:,.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.streaming", description=__doc__)
    parser.add_argument("images", type=Path, help="JPEG files, which are used again and again")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--commands", nargs="*", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--counts", nargs="*", type=int, default=[1000, 10_000])
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    photographs = [item.path for item in find_inputs([options.images])[0]]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        model = tb.load(options.model)
        rows = []
        for number, title in enumerate(options.commands):
            files = copies(photographs, COMMANDS[title].images, scratch / f"sample-{number}")
            rows.append([f"`{title}`", *throughput(model, COMMANDS[title], files, options.repeats)])
        print_table(["Command", "Images", "Bare method", "Into a run folder", "Throughput"], rows)
        if options.counts:
            growth(photographs, WARM_UP_IMAGES, options.model, scratch)  # fills the caches
        rows = [growth(photographs, count, options.model, scratch) for count in options.counts]
        print_table(["Images", "Time", "Peak memory"], rows)


if __name__ == "__main__":
    main()
