"""Attacks beside Foolbox, torchattacks and AutoAttack. The labels are the clean predictions.

The peers take steps of 2.5·eps/steps. Every result is judged by the PyTorch module.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import jaxperturb as jp
from benchmarks.case import OURS, Case, torch_contenders
from benchmarks.workload import Workload
from torch_bridge import reference

# Runs differ by their random starts. Ours may leave this much more of the images standing.
CHANCE = 0.005


class _Problem:
    def __init__(self, workload: Workload, count: int, eps: Sequence[float]) -> None:
        self.workload, self.module = workload, workload.module.eval()
        self.eps, self.steps = list(workload.eps or eps), workload.steps or 40
        self.images = workload.images(workload.count or count)
        self.pixels = workload.tensor(self.images)
        self.labels = self.module(self.pixels).argmax(1)
        self.classes = self.labels.cpu().numpy()

    def foolbox(self) -> Callable[[], Any]:
        import foolbox

        model = foolbox.PyTorchModel(self.module, (0, 1), self.workload.device)
        attack = foolbox.attacks.LinfPGD(rel_stepsize=2.5 / self.steps, steps=self.steps)
        return lambda: attack(model, self.pixels, self.labels, epsilons=self.eps)[1]

    def torchattacks(self) -> Callable[[], Any]:
        from torchattacks import PGD

        attacks = [PGD(self.module, eps, 2.5 * eps / self.steps, self.steps) for eps in self.eps]
        return lambda: [attack(self.pixels, self.labels) for attack in attacks]

    def autoattack(self) -> Callable[[], Any]:
        from pyautoattack import AutoAttack

        def run(eps: float) -> torch.Tensor:
            attack = AutoAttack(self.module, eps=eps, seed=0, device=self.workload.device)
            attack.attacks_to_run = ["apgd-ce", "apgd-t"]
            return attack.run_standard_evaluation(self.pixels, self.labels)[0]

        return lambda: [run(eps) for eps in self.eps]

    def survivors(self, found: Any) -> list[float]:
        """The share that is still right at each eps, after checking the distances."""
        if isinstance(found, jp.Robustness):
            adversarial = np.asarray(found.adversarial)
            found = [
                np.where(f[:, None, None, None], adversarial, self.images) for f in found.flipped
            ]
        shares = []
        for eps, examples in zip(self.eps, found, strict=True):
            pixels = (
                examples
                if torch.is_tensor(examples)
                else self.workload.tensor(np.asarray(examples))
            )
            if not (pixels - self.pixels).abs().max() <= eps + 1e-6:
                raise AssertionError(f"An example is further than {eps:g} away; not timing it.")
            shares.append(float((self.module(pixels).argmax(1) == self.labels).float().mean()))
        return shares

    def case(self, what: str, contenders: dict[str, Any], *, at_least_as_strong: bool) -> Case:
        def check(results: dict[str, Any]) -> dict[str, str]:
            shares = {label: self.survivors(found) for label, found in results.items()}
            best = np.min(list(shares.values()), 0)
            if at_least_as_strong and (shares[OURS] > best + CHANCE).any():
                raise AssertionError(
                    f"Our attack is weaker, with survivors {shares}; not timing it."
                )
            return {k: "survive: " + " ".join(f"{s:.1%}" for s in v) for k, v in shares.items()}

        radii = ", ".join(f"{eps:.3g}" for eps in self.eps)
        return Case(
            f"{what}, {len(self.images)} images, eps {radii}", len(self.images), contenders, check
        )


def pgd(workload: Workload, *, early_exit: bool) -> Case:
    """With early exit ours has its defaults. Without, everyone does the same work."""
    problem = _Problem(workload, 16, [1 / 255])

    def ours() -> list[Any]:
        return [
            jp.pgd(
                workload.model,
                problem.images,
                problem.classes,
                eps=eps,
                steps=problem.steps,
                step_size=None if early_exit else 2.5 * eps / problem.steps,
                early_exit=early_exit,
            ).adversarial
            for eps in problem.eps
        ]

    def theirs(module: Any) -> list[Any]:
        arguments = module, problem.pixels, problem.labels
        return [
            reference.pgd(
                *arguments, eps=eps, steps=problem.steps, step_size=2.5 * eps / problem.steps
            ).adversarial
            for eps in problem.eps
        ]

    contenders = {
        OURS: lambda: workload.model and ours,
        "foolbox": problem.foolbox,
        "torchattacks": problem.torchattacks,
        **({} if early_exit else torch_contenders(workload, theirs)),
    }
    return problem.case(f"PGD-{problem.steps}", contenders, at_least_as_strong=early_exit)


def curve(workload: Workload, *, attack: str) -> Case:
    problem = _Problem(workload, 1000, [0.05, 0.1, 0.2, 0.3])

    def ours() -> jp.Robustness:
        arguments = workload.model, problem.images, problem.classes
        return jp.robustness(*arguments, eps=problem.eps, attack=attack)

    peers = {"foolbox": problem.foolbox, "torchattacks": problem.torchattacks}
    contenders = {
        OURS: lambda: workload.model and ours,
        **(peers if attack == "pgd" else {"autoattack": problem.autoattack}),
    }
    return problem.case(f"a curve by {attack}", contenders, at_least_as_strong=True)
