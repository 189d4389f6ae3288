"""The Gabor paper's claim: standard (S), Gabor (G) and regularised (G+r) networks under attack.

Each finished run is kept in --out, so the same command resumes where it stopped.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.io.files import replacing
from jaxperturb.training.data import CONVENTIONS, default_holdout, load_data
from jaxperturb.training.evaluation import PROTOCOLS, score
from jaxperturb.training.settings import DataSettings

ATTACKS = {**PROTOCOLS, "apgd": {"attack": ["apgd-ce", "apgd-t"]}}
# The weights of the regulariser that are tried.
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


class Variant(NamedTuple):
    """Whether a network has Gabor layers, and the weight of their regulariser."""

    gabor: bool
    beta: float = 0.0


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
        self.convention = CONVENTIONS[self.name]
        self.eps = self.convention.eps[:3]

    def _path(self, variant: Variant, seed: int) -> Path:
        layers = f"gabor-{variant.beta:g}" if variant.gabor else "standard"
        return self.options.out / f"{self.name}-{layers}-{self.options.epochs}-{seed}.pth.tar"

    def _train(self, variant: Variant, seed: int) -> jp.Training:
        """Train a network, and return its state after the best epoch."""
        network = jp.GaborNetwork(
            self.architecture,
            self.data.images.shape[1:],
            classes=10,
            families=self.families if variant.gabor else (),
            mean=self.convention.mean,
            std=self.convention.std,
        )
        epochs = self.options.epochs
        recipe = jp.Recipe(
            epochs,
            schedule=(epochs * 2 // 3, epochs * 5 // 6),
            beta=variant.beta,
            augment=self.convention.augment,
            seed=seed,
        )
        states = jp.train(network, self.data, self.held_out, recipe)
        return max(states, key=lambda state: state.log[-1].valid_accuracy)

    def model(self, variant: Variant, seed: int) -> jp.Classifier:
        """Load a network from --out, after training it if it is not there."""
        path = self._path(variant, seed)
        if not path.exists():
            tb.save_checkpoint(self._train(variant, seed), path)
        training, _ = tb.load_checkpoint(path)
        return training.model

    def best_beta(self) -> float:
        """Return the β with the best held-out accuracy under PGD at the smallest eps."""
        images, labels, _ = self.held_out.take(slice(self.options.images))
        accuracies = {}
        for beta in BETAS:
            model = self.model(Variant(gabor=True, beta=beta), seed=0)
            curve = jp.robustness(model, images, labels, eps=self.eps[0], attack="pgd")
            accuracies[beta] = curve.accuracy[0]
            print(
                f"β {beta:g}: {curve.clean_accuracy:.1%} held out, {accuracies[beta]:.1%} attacked",
                flush=True,
            )
        return max(BETAS, key=lambda beta: accuracies[beta])

    def accuracies(self, protocol: str, variant: Variant, seed: int) -> list[float]:
        """Return the clean accuracy on the whole test set, then that at each eps, in percent."""
        path = self._path(variant, seed).with_suffix(f".{protocol}-{self.options.images}.json")
        if not path.exists():
            model = self.model(variant, seed)
            images, labels, _ = self.test.take(slice(self.options.images))
            curve = jp.robustness(model, images, labels, eps=self.eps, **ATTACKS[protocol])
            _, clean_accuracy = score(model, self.test)
            with replacing(path) as temporary:
                temporary.write_text(json.dumps([clean_accuracy, *100 * curve.accuracy]))
            for warning in curve.warnings:
                print(f"{path.name}: {warning}")
        return json.loads(path.read_text())

    def report(self, variants: dict[str, Variant]) -> None:
        """Print a Markdown table, a row at a time, with the mean and std over the seeds."""
        radii = " | ".join(f"{eps:.3g}" for eps in self.eps)
        print(f"\n| {self.name} | attack | clean | {radii} |")
        print("|---" * 6 + "|")
        for title, variant in variants.items():
            published = " | ".join(map(str, PUBLISHED[self.name][title]))
            print(f"| {title} | published | {published} |")
            for protocol in self.options.attacks:
                seeds = range(self.options.seeds)
                by_seed = np.array([self.accuracies(protocol, variant, seed) for seed in seeds])
                cells = " | ".join(map(_mean_and_std, by_seed.T))
                print(f"| {title} | {protocol} | {cells} |", flush=True)


def _mean_and_std(values: np.ndarray) -> str:
    if len(values) == 1:
        return f"{values.mean():.2f}"
    return f"{values.mean():.2f} ± {values.std(ddof=1):.2f}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gabor_paper", description=__doc__)
    add = parser.add_argument
    add("study", nargs="?", choices=PUBLISHED, default="mnist")
    add("--data", help="torchvision's root folder, or an .npz with part of the data set")
    add("--out", type=Path, default=Path("runs/gabor-paper"))
    add("--epochs", type=int, default=18)
    add("--seeds", type=int, default=3)
    add("--images", type=int, default=1000, help="how many test images to attack")
    add("--attacks", nargs="+", choices=ATTACKS, default=["paper", "apgd"])
    options = parser.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    is_file = options.data is not None and Path(options.data).is_file()
    source = DataSettings(dataset=options.data if is_file else options.study, data=options.data)
    data = load_data(source, tb.load_dataset)
    variants = {"S": Variant(gabor=False), "G": Variant(gabor=True)}
    if options.study == "mnist":
        study = Study("mnist", "lenet", (2,), *data, options)
        study.report(variants | {"G+r": Variant(gabor=True, beta=study.best_beta())})
    else:
        Study("cifar10", "madry", (2, 1), *data, options).report(variants)


if __name__ == "__main__":
    main()
