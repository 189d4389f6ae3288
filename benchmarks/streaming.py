"""Long runs: throughput beside the bare methods, and time and memory as the images grow."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.measure import timed
from benchmarks.tables import print_table
from jaxperturb.io.inputs import find_inputs
from jaxperturb.io.layout import DEFAULT_FIGURES

# A sample of a run this long gets its share of the large pictures.
LONG_RUN = 50_000


class Command(NamedTuple):
    """`bare` holds what the command passes to the method by itself."""

    method: Callable[..., Any]
    images: int
    bare: tuple[tuple[str, Any], ...] = ()


COMMANDS = {
    "explain": Command(jp.meaningful_perturbation, 24),
    "explain --method grad-cam": Command(jp.grad_cam, 768),
    "attack": Command(jp.pgd, 384, (("quantize", True),)),
    "evaluate": Command(jp.robustness, 512),
    "defend": Command(jp.remove_patch, 1024),
}


def copies(photographs: list[Path], count: int, folder: Path) -> list[Path]:
    folder.mkdir()
    links = [folder / f"{number:06}.jpg" for number in range(count)]
    for link, target in zip(links, islice(cycle(photographs), count), strict=True):
        link.symlink_to(target.absolute())
    return links


def throughput(
    model: jp.Classifier, command: Command, files: list[Path], repeats: int
) -> list[str]:
    """Milliseconds for each image in the best round, since the first one compiles."""
    folder, images = files[0].parent, jp.load_images(files, model)
    ids, given, classes = [item.id for item in find_inputs([folder])[0]], {}, []
    if command.method is jp.robustness:
        classes = [model(images).argmax(1)]
        given["labels"] = table = folder.with_suffix(".csv")
        table.write_text("".join(f"{f.name},{c}\n" for f, c in zip(files, classes[0], strict=True)))
    options: dict[str, Any] = {"figures": round(len(files) * DEFAULT_FIGURES / LONG_RUN), **given}

    def stream(inputs: Any) -> None:
        jp.run_files(command.method, model, inputs, f"{folder}-run", overwrite=True, **options)

    def bare() -> Any:
        return command.method(model, images, *classes, ids=ids, **dict(command.bare))

    def milliseconds(call: Callable[[], Any]) -> float:
        return 1000 * timed(call)[0] / len(files)

    rounds = [(milliseconds(bare), milliseconds(lambda: stream(folder))) for _ in range(repeats)]
    alone, streamed = map(min, zip(*rounds, strict=True))
    return [f"{len(files)}", f"{alone:.1f}", f"{streamed:.1f}", f"{alone / streamed:.0%}"]


def whole_command(*arguments: object) -> tuple[float, float]:
    """Seconds and peak megabytes."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "jaxperturb", *map(str, arguments)]
    process, peak = subprocess.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        # `ru_maxrss` would start from this process's own.
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))])
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, peak / 1024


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
        scratch, model, rows = Path(name), tb.load(options.model), []
        for number, title in enumerate(options.commands):
            files = copies(photographs, COMMANDS[title].images, scratch / f"sample-{number}")
            rows.append([f"`{title}`", *throughput(model, COMMANDS[title], files, options.repeats)])
        print_table(["Command", "Images", "Bare method", "Into a run folder", "Throughput"], rows)
        rows, explain = [], ("explain", "--method", "grad-cam", "--model", options.model)
        # The first run only fills the caches.
        for count in [64, *options.counts] if options.counts else []:
            copies(photographs, count, scratch / str(count))
            seconds, peak = whole_command(
                *explain, scratch / str(count), "--out", scratch / f"{count}-run"
            )
            rows.append([f"{count:,}", f"{seconds:.1f} s", f"{peak:,.0f} MB"])
        print_table(["Images", "Time", "Peak memory"], rows[1:])


if __name__ == "__main__":
    main()
