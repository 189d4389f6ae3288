"""Converts many architectures with random weights, and prints `compare`'s errors as Markdown."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import torchvision

import torch_bridge as tb
from torch_bridge.random_weights import randomize

TIMM = [
    "beit_base_patch16_224",
    "cait_xxs24_224",
    "coatnet_nano_rw_224",
    "convnextv2_atto",
    "deit_tiny_distilled_patch16_224",
    "ecaresnet26t",
    "edgenext_xx_small",
    "eva02_tiny_patch14_224",
    "ghostnet_050",
    "levit_128s",
    "mixer_s32_224",
    "mobilevit_xxs",
    "nfnet_l0",
    "poolformer_s12",
    "pvt_v2_b0",
    "resnest14d",
    "resnetblur18",
    "resnetv2_50x1_bit",
    "swin_tiny_patch4_window7_224",
    "tf_efficientnet_b0",
]
COLUMNS = (
    "model",
    "input",
    "logits",
    "worst layer",
    "gradient",
    "its tolerance",
    "spread",
    "result",
)


def _row(name: str, side: int | None) -> list[str]:
    torch.manual_seed(0)
    fixed = "vit" in name or "inception" in name or not name.startswith("torchvision:")
    source = tb.load_source(
        name, pretrained=False, input_shape=None if fixed or not side else (side, side)
    )
    randomize(source)
    module = source.module.requires_grad_(False)
    parity = tb.compare(module, tb.convert(**vars(source)))
    figures = (
        max(parity[f"{form}logits"].error for form in ("", "frozen ")),
        max(check.error for check in parity.layers),
        max(parity[f"{form}input gradient"].error for form in ("", "frozen ")),
        parity["input gradient"].tolerance,
        parity.spread,
    )
    result = "ok" if parity else f"MISMATCH at {parity.first_departure}"
    return [name, str(source.input_shape[0]), *(f"{figure:.0e}" for figure in figures), result]


def main() -> None:
    every = [f"torchvision:{name}" for name in torchvision.models.list_models(torchvision.models)]
    parser = argparse.ArgumentParser("python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("--models", nargs="+", default=every + TIMM)
    parser.add_argument(
        "--side", type=int, help="the input of torchvision models that take any size"
    )
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|", flush=True)
    failed = False
    # A fresh process now and then gives back the memory of compiled programs.
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn"), max_tasks_per_child=8) as pool:
        futures = {name: pool.submit(_row, name, arguments.side) for name in arguments.models}
        for name, future in futures.items():
            error = future.exception()
            row = [name, *[""] * 6, repr(error)] if error else future.result()
            failed |= row[-1] != "ok"
            print("| " + " | ".join(row) + " |", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
