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
MODELS_PER_PROCESS = 5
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
    """Convert and compare one model, and return its cells of the table."""
    torch.manual_seed(0)
    shape = None
    if name.startswith("torchvision:"):
        shape = (224, 224) if "vit" in name else (96, 96)  # small, where the model allows it
    source = tb.load_source(name, pretrained=False, input_shape=shape, classes=1000)
    randomize(source)
    module = source.module.requires_grad_(False)
    parity = tb.compare(module, source.classifier())
    figures = (
        max(parity["logits"].error, parity["frozen logits"].error),
        max(check.error for check in parity.layers),
        max(parity["input gradient"].error, parity["frozen input gradient"].error),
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
            blanks = ["" for _ in COLUMNS[1:-1]]
            rows.append([name, *blanks, repr(error)])
        gc.collect()
    return rows


def _rows_in_fresh_process(names: list[str]) -> list[list[str]]:
    """Run `_rows` in a process of its own, whose end frees the memory of the compiled programs."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(_rows, names).result()


def main() -> None:
    classifiers = torchvision.models.list_models(torchvision.models)
    all_models = TIMM + [f"torchvision:{name}" for name in classifiers]
    parser = argparse.ArgumentParser("python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("--models", nargs="+", default=all_models)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|", flush=True)
    starts = range(0, len(arguments.models), MODELS_PER_PROCESS)
    groups = [arguments.models[start : start + MODELS_PER_PROCESS] for start in starts]
    failed = False
    for rows in map_in_order(_rows_in_fresh_process, groups, arguments.jobs):
        for row in rows:
            failed |= row[-1] != "ok"
            print("| " + " | ".join(row) + " |", flush=True)
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    main()
