"""Each method with its defaults on a few photographs: as a call, and as a whole command."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.first_result import first_and_again
from benchmarks.measure import timed
from benchmarks.tables import print_table
from jaxperturb.io.inputs import find_inputs

TARGET = 859  # ImageNet's toaster
# Each command's arguments, and the call that does the same work.
METHODS: dict[str, Callable[..., object]] = {
    "explain --method grad-cam": jp.grad_cam,
    "explain --method meaningful": jp.meaningful_perturbation,
    "explain --method pixel-mask": jp.pixel_mask,
    "explain --method extremal": jp.extremal_perturbation,
    "attack --method pgd": partial(jp.pgd, labels=None, quantize=True),
    "attack --method apgd": partial(jp.apgd, labels=None, quantize=True),
    f"attack --method fool --target {TARGET}": partial(jp.fool, targets=TARGET, quantize=True),
    "defend": jp.remove_patch,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.commands", description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 16])
    options = parser.parse_args()
    model = tb.load(options.model)
    files = [item.path for item in find_inputs([options.images])[0]]
    rows = []
    for command, method in METHODS.items():
        row = [f"`{command}`"]
        for count in options.counts:
            chosen = files[:count]
            call = partial(method, model, jp.load_images(chosen, model))
            call()  # compiles
            seconds, _ = timed(call)
            first, again = first_and_again(*command.split(), *chosen, "--model", options.model)
            row += [f"{seconds:.2f}", f"{first:.1f}", f"{again:.1f}"]
        rows.append(row)
    header = ["Command"]
    for count in options.counts:
        header += [f"{count}: call", "first", "again"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
