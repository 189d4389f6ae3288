"""The Gabor paper's claim: standard (S), Gabor (G) and regularised (G+r) networks under attack.

Each finished run is kept in --out, so the same command goes on where it stopped.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.io.files import replacing
from jaxperturb.training.data import CONVENTIONS, default_holdout, load_data
from jaxperturb.training.evaluation import PROTOCOLS, score
from jaxperturb.training.settings import DataSettings

BETAS = (1e-3, 3e-3, 1e-2)
# Clean accuracy, and accuracy at each eps, from the authors' plotting script.
PUBLISHED = {
    "mnist": {
        "S": (99.36, 83.04, 4.38, 0.34),
        "G": (99.03, 80.58, 7.94, 0.78),
        "G+r": (98.75, 88.47, 21.90, 0.69),
    },
    "cifar10": {"S": (92.03, 34.22, 23.63, 13.88), "G": (91.35, 37.60, 30.11, 19.50)},
}


@dataclass
class Study:
    """One data set and one network. The best epoch and β are chosen on held-out images."""

    name: str
    architecture: str
    families: Sequence[int]
    data: jp.Dataset
    test: jp.Dataset
    options: argparse.Namespace

    def __post_init__(self) -> None:
        self.data, self.held_out = self.data.split(default_holdout(self.data))
        self.usual = CONVENTIONS[self.name]
        self.eps = self.usual.eps[:3]

    def _path(self, gabor: bool, beta: float, seed: int) -> Path:
        kind = f"gabor-{beta:g}" if gabor else "standard"
        return self.options.out / f"{self.name}-{kind}-{self.options.epochs}-{seed}.pth.tar"

    def model(self, gabor: bool, beta: float, seed: int) -> jp.Classifier:
        if not (path := self._path(gabor, beta, seed)).exists():
            shape, epochs = self.data.images.shape[1:], self.options.epochs
            network = jp.GaborNetwork(
                self.architecture, shape, 10, mean=self.usual.mean, std=self.usual.std
            )
            network = replace(network, families=self.families if gabor else ())
            drops, augment = (epochs * 2 // 3, epochs * 5 // 6), self.usual.augment
            recipe = jp.Recipe(epochs, schedule=drops, beta=beta, augment=augment, seed=seed)
            runs = jp.train(network, self.data, self.held_out, recipe)
            tb.save_checkpoint(max(runs, key=lambda run: run.log[-1].valid_accuracy), path)
        return tb.load_checkpoint(path)[0].model

    def best_beta(self) -> float:
        images, labels, _ = self.held_out.take(slice(self.options.images))
        found = {}
        for beta in BETAS:
            curve = jp.robustness(
                self.model(True, beta, 0), images, labels, eps=self.eps[0], attack="pgd"
            )
            found[beta] = curve.accuracy[0]
            print(
                f"β {beta:g}: {curve.clean_accuracy:.1%} held out, {found[beta]:.1%} attacked",
                flush=True,
            )
        return max(BETAS, key=found.__getitem__)

    def figures(self, protocol: str, *run: Any) -> list[float]:
        """In percent: clean accuracy on the whole test set, then accuracy at each eps."""
        path = self._path(*run).with_suffix(f".{protocol}-{self.options.images}.json")
        if not path.exists():
            model, (images, labels, _) = (
                self.model(*run),
                self.test.take(slice(self.options.images)),
            )
            curve = jp.robustness(model, images, labels, eps=self.eps, **PROTOCOLS[protocol])
            with replacing(path) as temporary:
                temporary.write_text(
                    json.dumps([score(model, self.test)[1], *100 * curve.accuracy])
                )
            for warning in curve.warnings:
                print(f"{path.name}: {warning}")
        return json.loads(path.read_text())

    def report(self, kinds: dict[str, tuple[bool, float]]) -> None:
        print(
            f"\n| {self.name} | attack | clean |", " | ".join(f"{eps:.3g}" for eps in self.eps), "|"
        )
        print("|---" * 6 + "|")
        for kind, run in kinds.items():
            print(f"| {kind} | published |", " | ".join(map(str, PUBLISHED[self.name][kind])), "|")
            for protocol in self.options.attacks:
                seeds = np.array(
                    [self.figures(protocol, *run, s) for s in range(self.options.seeds)]
                )
                spread = [
                    f" ± {column.std(ddof=1):.2f}" if len(seeds) > 1 else "" for column in seeds.T
                ]
                cells = (f"{mean:.2f}{s}" for mean, s in zip(seeds.mean(0), spread, strict=True))
                print(f"| {kind} | {protocol} |", " | ".join(cells), "|", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gabor_paper", description=__doc__)
    add = parser.add_argument
    add("study", nargs="?", choices=PUBLISHED, default="mnist")
    add("--data", help="torchvision's root folder, or an .npz with part of the data set")
    add("--out", type=Path, default=Path("runs/gabor-paper"))
    add("--epochs", type=int, default=18)
    add("--seeds", type=int, default=3)
    add("--images", type=int, default=1000, help="how many test images to attack")
    add("--attacks", nargs="+", choices=PROTOCOLS, default=["paper", "auto"])
    options = parser.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    is_file = options.data and Path(options.data).is_file()
    source = DataSettings(dataset=options.data if is_file else options.study, data=options.data)
    data = load_data(source, tb.load_dataset)
    kinds = {"S": (False, 0.0), "G": (True, 0.0)}
    if options.study == "mnist":
        study = Study("mnist", "lenet", (2,), *data, options)
        study.report(kinds | {"G+r": (True, study.best_beta())})
    else:
        Study("cifar10", "madry", (2, 1), *data, options).report(kinds)


if __name__ == "__main__":
    main()
