"""The Gabor paper's claim: standard (S), Gabor (G) and regularised (G+r) networks under attack.

G and G+r start as the authors' do, and "G, narrow" from our default start. Each finished run is
kept in --out, so the same command resumes where it stopped.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.tables import markdown
from jaxperturb.io.files import replacing
from jaxperturb.training.data import CONVENTIONS, default_holdout, load_data
from jaxperturb.training.evaluation import PROTOCOLS, score
from jaxperturb.training.settings import DataSettings
from jaxperturb.types import GaborStart

ATTACKS = {**PROTOCOLS, "apgd": {"attack": ["apgd-ce", "apgd-t"]}}
# The weights of the regulariser that are tried.
BETAS = (1e-3, 3e-3, 1e-2, 3e-2)


class Variant(NamedTuple):
    """How a network's Gabor layer starts, if it has one, and the weight of its regulariser."""

    start: GaborStart | None
    beta: float = 0.0


@dataclass
class Study:
    """LeNet on one data set. The best epoch and β are chosen on held-out images."""

    name: str
    data: jp.Dataset
    test: jp.Dataset
    options: argparse.Namespace

    def __post_init__(self) -> None:
        self.data, self.held_out = self.data.split(default_holdout(self.data))
        self.convention = CONVENTIONS[self.name]
        self.eps = self.convention.eps[:3]

    def _path(self, variant: Variant, seed: int) -> Path:
        layers = f"{variant.start}-{variant.beta:g}" if variant.start else "standard"
        return self.options.out / f"{self.name}-{layers}-{self.options.epochs}-{seed}.pth.tar"

    def _train(self, variant: Variant, seed: int) -> jp.Training:
        """Train a network, and return its state after the best epoch."""
        network = jp.GaborNetwork(
            "lenet",
            self.data.images.shape[1:],
            classes=10,
            families=[2] if variant.start else (),
            start=variant.start or "published",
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
        *_, training = jp.train(network, self.data, self.held_out, recipe)
        return training.best

    def training(self, variant: Variant, seed: int) -> jp.Training:
        """Load a network from --out, after training it if it is not there."""
        path = self._path(variant, seed)
        if not path.exists():
            tb.save_checkpoint(self._train(variant, seed), path)
        return tb.load_checkpoint(path)[0]

    def best_beta(self, seed: int) -> float:
        """Return the β with the best held-out accuracy under PGD at the smallest eps."""
        images, labels, _ = self.held_out.sample(self.options.images)
        accuracies = {}
        for beta in BETAS:
            model = self.training(Variant("published", beta), seed).model
            curve = jp.robustness(model, images, labels, eps=self.eps[0], attack="pgd")
            accuracies[beta] = curve.accuracy[0]
            print(f"β {beta:g}: {curve.clean_accuracy:.1%} clean, {accuracies[beta]:.1%} attacked")
        return max(BETAS, key=lambda beta: accuracies[beta])

    def accuracies(self, variant: Variant, seed: int) -> list[float]:
        """Return the clean accuracy on the whole test set, then that at each eps, in percent."""
        attack, count = self.options.attack, self.options.images
        path = self._path(variant, seed).with_suffix(f".{attack}-{count}.json")
        if not path.exists():
            model = self.training(variant, seed).model
            images, labels, _ = self.test.sample(count)
            curve = jp.robustness(model, images, labels, eps=self.eps, **ATTACKS[attack])
            _, clean_accuracy = score(model, self.test)
            with replacing(path) as temporary:
                temporary.write_text(json.dumps([clean_accuracy, *100 * curve.accuracy]))
            for warning in curve.warnings:
                print(f"{path.name}: {warning}")
        return json.loads(path.read_text())

    def largest_sigma(self, variant: Variant, seed: int) -> float:
        """Return the |σ| of the narrowest family after training."""
        return float(np.abs(self.training(variant, seed).weights["conv1.sigmas"]).max())

    def report(self, variants: dict[str, Variant], seeds: Sequence[int]) -> None:
        """Print the means over the seeds with 95% intervals, and Welch's test against S."""
        results = {
            title: np.array([self.accuracies(variant, seed) for seed in seeds])
            for title, variant in variants.items()
        }
        rows = []
        for title, by_seed in results.items():
            rows.append([title, *map(_summary, by_seed.T)])
            if title != "S":
                test = stats.ttest_ind(by_seed, results["S"], equal_var=False)
                rows.append(["p against S", *(f"{p:.1g}" for p in test.pvalue)])
        print(markdown(["Network", "Clean", *(f"{eps:.3g}" for eps in self.eps)], rows))
        sigmas = [self.largest_sigma(variants["G"], seed) for seed in seeds]
        correlation = stats.spearmanr(sigmas, results["G"][:, 1]).statistic
        print(f"G's largest |σ| and its accuracy at the first eps correlate by {correlation:.2f}.")


def _summary(values: np.ndarray) -> str:
    """The mean ± half its 95% interval, and the range."""
    half_width = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():.1f} ± {half_width:.1f} ({values.min():.1f} to {values.max():.1f})"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gabor_paper", description=__doc__)
    add = parser.add_argument
    add("study", nargs="?", choices=["mnist", "cifar10"], default="mnist")
    add("--data", help="torchvision's root folder, or an .npz with part of the data set")
    add("--out", type=Path, default=Path("runs/gabor-paper"))
    add("--epochs", type=int, default=6)
    add("--seeds", type=int, default=8)
    add("--images", type=int, default=1000, help="how many test images to attack")
    add("--attack", choices=ATTACKS, default="pgd")
    options = parser.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    is_file = options.data is not None and Path(options.data).is_file()
    source = DataSettings(dataset=options.data if is_file else options.study, data=options.data)
    study = Study(options.study, *load_data(source, tb.load_dataset), options)
    # The narrow start was chosen with the seeds below 10, so the study takes others.
    seeds = range(10, 10 + options.seeds)
    variants = {"S": Variant(None), "G": Variant("published"), "G, narrow": Variant("narrow")}
    if options.study == "mnist":
        variants["G+r"] = Variant("published", study.best_beta(seed=0))
    study.report(variants, seeds)


if __name__ == "__main__":
    main()
