"""Converts many architectures with random weights, and prints `compare`'s errors as Markdown."""

import argparse
import gc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import torchvision

import torch_bridge as tb
from jaxperturb.runtime.threads import map_in_order
from torch_bridge.loading.random_weights import randomize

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
    "spread",
    "result",
)


def _row(name: str) -> list[str]:
    torch.manual_seed(0)
    shape = None
    if name.startswith("torchvision:"):
        shape = (224, 224) if "vit" in name else (96, 96)  # small, where the model allows it
    source = tb.load_source(name, pretrained=False, input_shape=shape, classes=1000)
    randomize(source)
    module = source.module.requires_grad_(False)
    parity = tb.compare(module, source.classifier())
    figures = (
        max(parity[f"{form}logits"].error for form in ("", "frozen ")),
        max(check.error for check in parity.layers),
        max(parity[f"{form}input gradient"].error for form in ("", "frozen ")),
        parity.spread,
    )
    result = "ok" if parity else f"MISMATCH at {parity.first_departure}"
    return [name, str(source.input_shape[0]), *(f"{figure:.0e}" for figure in figures), result]


def _rows(names: list[str]) -> list[list[str]]:
    rows = []
    for name in names:
        try:
            rows.append(_row(name))
        except Exception as error:
            rows.append([name, *[""] * (len(COLUMNS) - 2), repr(error)])
        gc.collect()
    return rows


def _rows_in_fresh_process(names: list[str]) -> list[list[str]]:
    """A fresh process gives back the memory of the compiled programs."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_rows, names).result()


def main() -> None:
    every = [f"torchvision:{name}" for name in torchvision.models.list_models(torchvision.models)]
    parser = argparse.ArgumentParser("python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("--models", nargs="+", default=TIMM + every)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|", flush=True)
    groups = [arguments.models[first : first + 5] for first in range(0, len(arguments.models), 5)]
    failed = False
    for rows in map_in_order(_rows_in_fresh_process, groups, arguments.jobs):
        for row in rows:
            failed |= row[-1] != "ok"
            print("| " + " | ".join(row) + " |", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
