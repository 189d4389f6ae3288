"""Times jaxperturb beside PyTorch. Run it on an idle machine."""

import argparse
import json
import os
import platform
from importlib.metadata import version
from pathlib import Path

import jax
import torch

from benchmarks.case import OURS
from benchmarks.cases import CASES
from benchmarks.measure import match_frameworks, measure
from benchmarks.workload import Workload
from jaxperturb.cli.options import fractions
from jaxperturb.ops.backend import default_device
from jaxperturb.runtime.threads import usable_cores
from jaxperturb.types import Json

MODELS = ["resnet18.a1_in1k", "resnet50.a1_in1k", "mobilenetv3_small_100.lamb_in1k"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=["pixel-mask"])
    add(
        "--models",
        nargs="+",
        default=MODELS,
        help="names that torch_bridge.load takes; for train, such as vgg16-3-1-3",
    )
    add("--size", nargs="+", type=int, help="H W or H W C, instead of each model's own")
    add("--random-weights", action="store_true", help="download nothing")
    add("--images", help="a folder, or a data set such as mnist; by default crops of a sample")
    add("--data", type=Path, help="where that data set is")
    add("--count", type=int, help="how many images, instead of each case's own number")
    add("--steps", type=int, help="how many steps, instead of each case's own number")
    add("--eps", nargs="+", default=[], help="the attacks' radii, such as 1/255")
    add("--device", choices=["cpu", "gpu"], help="by default JAX's own choice")
    add("--repeats", type=int, default=5, help="0 reports the run that is checked")
    add(
        "--skip",
        nargs="+",
        default=[],
        metavar="CONTENDER",
        help="such as compiled, which is slow to build",
    )
    add("--no-first-calls", action="store_true", help="skip first-call time and peak memory")
    add("--json", type=Path, default=Path("benchmark.json"))
    return parser


def _print_result(result: dict[str, Json]) -> None:
    """Print a line for ours and for each baseline."""
    print(f"\n{result['case']} on {result['model']}: {result['work']}")
    for role, contender in {OURS: OURS, **result["baselines"]}.items():
        figures = result["contenders"][contender]
        title = role if role == contender else f"{role} ({contender})"
        ratio = "" if role == OURS else f"{result['ratios'][role]:.2f}x"
        line = f"  {title:24}{figures['milliseconds_per_unit']:9.2f} ms{ratio:>8}"
        if "first_call_seconds" in figures:
            line += f"   first call {figures['first_call_seconds']:5.1f} s"
            line += f"   peak {figures['peak_megabytes']:5.0f} MB"
        print(line, result["notes"].get(contender, ""), flush=True)


def main(argv: list[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    if arguments.device:
        # Through the environment too, for the processes that time first calls.
        os.environ["JAX_PLATFORMS"] = {"cpu": "cpu", "gpu": "cuda,cpu"}[arguments.device]
        jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
    match_frameworks()
    record: dict[str, Json] = {
        "device": default_device().device_kind,
        "cores": usable_cores(),
        "python": platform.python_version(),
        "versions": {name: version(name) for name in ("jax", "torch", "timm", "torchvision")},
        "random_weights": arguments.random_weights,
        "results": [],
    }
    print({name: value for name, value in record.items() if name != "results"})
    for name in arguments.models:
        workload = Workload(
            name,
            arguments.random_weights,
            size=arguments.size,
            image_source=arguments.images,
            data_root=arguments.data,
            count=arguments.count,
            steps=arguments.steps,
            eps=tuple(fractions("eps", arguments.eps)),
        )
        for case in arguments.cases:
            torch.compiler.reset()
            result = measure(
                case,
                workload,
                repeats=arguments.repeats,
                skip=arguments.skip,
                first_calls=not arguments.no_first_calls,
            )
            _print_result(result)
            record["results"].append(result)
            arguments.json.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
