"""Runs the essential tests, `validate` and the speed table on a card, and writes one file.

It needs no network and takes under 10 minutes. Without a card it is a small rehearsal on the CPU.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

from benchmarks.tables import markdown

ROOT = Path(__file__).parents[2]
TOTAL_SECONDS = 570
TESTS = "tests/gpu", "tests/bridge/test_convert.py", "tests/bridge/test_to_torch.py"
_TEST_SECONDS, _VALIDATE_SECONDS, _ROW_SECONDS = 150, 100, 110
# With less time left, a step would not get past its imports and compilation.
_LEAST_SECONDS = 25
_LINES_SHOWN = 60
# Each step is a process of its own, so this one holds no memory on the card.
_DESCRIBE = """
import platform, jax, torch
device = jax.devices()[0]
print(f"{device.platform}: {jax.local_device_count()} × {device.device_kind}")
print(f"Python {platform.python_version()}, JAX {jax.__version__}, torch {torch.__version__}")
print(f"PyTorch sees {torch.cuda.device_count()} card(s).")
"""


class Row(NamedTuple):
    """A row of the speed table. A rehearsal has 2 images in place of any more, and 2 steps."""

    title: str
    target: str
    case: str
    images: int
    steps: int
    model: str = "resnet18"
    is_compiled: bool = True


# The rows that matter most come first, in case time runs out.
ROWS = (
    Row("PixelMask, 128 images × 2 samples", "2x plain, 1.2x tuned", "pixel-mask-batch", 128, 32),
    Row("PixelMask, 1 image × 16 samples", "3x plain", "pixel-mask", 1, 64),
    Row("PGD, 256 images, every step", "2x plain, 1.2x tuned", "pgd-full", 256, 20),
    Row("Grad-CAM, 1,024 images", "2x plain", "grad-cam-batch", 1024, 1, is_compiled=False),
    Row("PGD, 256 images, early exit", "10x Foolbox", "pgd", 256, 40, is_compiled=False),
    Row("Training LeNet", "3x plain", "train", 12_800, 1, "lenet-2", is_compiled=False),
    Row("Training with PGD-10", "3x plain", "train-pgd", 2560, 10, "madry", is_compiled=False),
)


class Report:
    """A Markdown file that is written anew after every step, and the time that is left for it."""

    def __init__(self, path: Path, seconds: float) -> None:
        self.path = path
        self.deadline = time.monotonic() + seconds
        self.sections: dict[str, str] = {}
        self.has_failures = False

    def write(self, title: str, text: str) -> None:
        self.sections[title] = text
        parts = (f"## {name}\n\n{body.rstrip()}\n" for name, body in self.sections.items())
        self.path.write_text("\n".join(["# jaxperturb on a GPU\n", *parts]), "utf-8")

    def run(self, arguments: list[str], seconds: float) -> tuple[str, str]:
        """Run Python for at most so long. Return "passed" or what went wrong, and the output."""
        seconds = min(seconds, self.deadline - time.monotonic())
        if seconds < _LEAST_SECONDS:
            return "not run, for lack of time", ""
        variables = {"HF_HUB_OFFLINE": "1", "JAXPERTURB_CACHE": "off", "PYTHONUNBUFFERED": "1"}
        with TemporaryFile("w+", encoding="utf-8") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env=os.environ | variables,
                start_new_session=True,
            )
            try:
                outcome = "failed" if process.wait(seconds) else "passed"
            except subprocess.TimeoutExpired:
                outcome = f"stopped after {seconds:.0f} s"
            finally:
                if process.poll() is None:  # with its workers, which would hold the card
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            log.seek(0)
            self.has_failures |= outcome == "failed"
            return outcome, log.read()

    def step(self, title: str, arguments: list[str], seconds: float) -> str:
        """Run Python, and make a section of the end of its output. Return that output."""
        outcome, output = self.run(arguments, seconds)
        last_lines = "".join(f"    {line}\n" for line in output.splitlines()[-_LINES_SHOWN:])
        self.write(title, f"Outcome: {outcome}.\n\n{last_lines}")
        print(f"{title}: {outcome}.", flush=True)
        return output


def _speed_cells(report: Report, row: Row, is_rehearsal: bool) -> list[str]:
    """Measure a row, and return our milliseconds and the ratios."""
    skipped = [name for name in ("foolbox", "torchattacks") if not find_spec(name)]
    if row.case == "pgd" and "foolbox" in skipped:
        return ["", "not run, as Foolbox is not installed"]
    skipped += ["folded", "pytorch-grad-cam"]
    count, steps = (min(row.images, 2), 2) if is_rehearsal else (row.images, row.steps)
    options = f"--cases {row.case} --models {row.model} --count {count} --steps {steps}"
    options += " --random-weights --no-first-calls --repeats 3"
    # If torch.compile fails or takes too long, the other baselines are still worth having.
    tries = [skipped] if row.is_compiled and not is_rehearsal else []
    for skip in [*tries, [*skipped, "compiled"]]:
        with TemporaryDirectory() as folder:
            path = Path(folder, "result.json")
            arguments = ["-m", "benchmarks", *options.split(), "--json", str(path), "--skip", *skip]
            title = row.title if "compiled" in skip else f"{row.title}, with torch.compile"
            report.step(title, arguments, _ROW_SECONDS)
            if path.exists():
                (result,) = json.loads(path.read_bytes())["results"]
                milliseconds = result["contenders"]["jaxperturb"]["milliseconds_per_unit"]
                ratios = (f"{ratio:.2f}x {name}" for name, ratio in result["ratios"].items())
                return [f"{milliseconds:.3g}", ", ".join(ratios)]
    return ["", "no figure; see below"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.report", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="the most in all")
    options = parser.parse_args(argv)
    report = Report(options.out, options.seconds)
    description = report.step("Machine", ["-c", _DESCRIBE], _VALIDATE_SECONDS)
    is_rehearsal = not any(line.startswith("gpu:") for line in description.splitlines())
    if is_rehearsal:
        report.write("Rehearsal", "JAX finds no card, so all that follows is small, and the CPU's.")
    workers = ["--numprocesses", str(min(8, os.cpu_count() or 1))] if find_spec("xdist") else []
    tests = ["-m", "pytest", "-q", "--tb=short", "--as-gpu", "-m", "not slow", *workers, *TESTS]
    report.step("Tests", tests, _TEST_SECONDS)
    validate = "-m jaxperturb validate --model resnet18 --random-weights"
    report.step("validate", validate.split(), _VALIDATE_SECONDS)

    header, table = ["Job", "Target", "ms for each unit", "Measured"], list[list[str]]()
    report.write("Speed", markdown(header, table))
    for row in ROWS:
        table.append([row.title, row.target, *_speed_cells(report, row, is_rehearsal)])
        report.write("Speed", markdown(header, table))
    print(f"The report is {options.out}.")
    if report.has_failures:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
