"""Attacks beside Foolbox, torchattacks and AutoAttack. The labels are the clean predictions.

The peers take steps of 2.5·eps/steps. Every result is judged by the PyTorch module.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import jaxperturb as jp
from benchmarks.case import OURS, Case, require_close, torch_contenders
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


def apgd(workload: Workload) -> Case:
    """Every step runs. With no reference, torchattacks' APGD drives each form of the module."""
    problem = _Problem(workload, 8, [1 / 255])
    (eps,), steps = problem.eps, problem.steps

    def ours() -> list[Any]:
        arguments = workload.model, problem.images, problem.classes
        return [jp.apgd(*arguments, eps=eps, steps=steps, early_exit=False).adversarial]

    def theirs(module: Any) -> list[Any]:
        from torchattacks import APGD

        return [APGD(module, eps=eps, steps=steps)(problem.pixels, problem.labels)]

    contenders = {OURS: lambda: workload.model and ours, **torch_contenders(workload, theirs)}
    return problem.case(f"APGD-{steps}", contenders, at_least_as_strong=True)


def fool(workload: Workload) -> Case:
    """Every step runs, toward the class after the predicted one."""
    problem = _Problem(workload, 8, [1 / 255])
    (eps,), pixels = problem.eps, problem.pixels
    targets = (problem.labels + 1) % workload.model.class_count()
    options: dict[str, Any] = {"eps": eps, "steps": problem.steps, "lr": eps / 4}
    options |= {"goal": "log", "projected": True}

    def ours() -> Any:
        arguments = workload.model, problem.images, targets.cpu().numpy()
        found = jp.fool(*arguments, early_exit=False, **options)
        return workload.tensor(np.asarray(found.adversarial))

    def theirs(module: Any) -> torch.Tensor:
        start = torch.zeros_like(pixels)
        return reference.fool(module, pixels, targets, start=start, **options).adversarial

    def check(results: dict[str, Any]) -> None:
        before, own = problem.module(pixels), targets[:, None]
        gains = {k: (problem.module(x) - before).gather(1, own).cpu() for k, x in results.items()}
        for label, gain in gains.items():
            require_close(f"{label}'s gain in the target's logit", gain, gains["plain"], 0.1)

    contenders: dict[str, Any] = {OURS: lambda: ours, **torch_contenders(workload, theirs)}
    return Case(f"{len(pixels)} images × {problem.steps} steps", len(pixels), contenders, check)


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
