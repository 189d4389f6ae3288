"""Attacks beside Foolbox and torchattacks. The labels are the clean predictions.

The peers take steps of 2.5·eps/steps. Every result is judged by the PyTorch module.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import jaxperturb as jp
from benchmarks.case import (
    OURS,
    Call,
    Case,
    Contender,
    Output,
    after_conversion,
    require_close,
    torch_contenders,
)
from benchmarks.workload import Workload
from jaxperturb.types import AnyArray
from torch_bridge import reference

# Runs differ by their random starts, so ours may leave a robust accuracy this much above the best.
ACCURACY_MARGIN = 0.005
# The length of all of a peer's steps together, in units of eps.
PATH_LENGTH = 2.5
DEFAULT_STEPS = 40


class _Problem:
    """The images to attack, in both frameworks' forms, and the peers' contenders for them.

    A contender's output is a batch of adversarial images for each eps, or a `jp.Robustness`.
    """

    def __init__(self, workload: Workload, count: int, eps: Sequence[float]) -> None:
        self.workload = workload
        self.module = workload.module.eval()
        self.eps = list(workload.eps or eps)
        self.steps = workload.steps or DEFAULT_STEPS
        self.images = workload.images(workload.count or count)
        self.pixels = workload.tensor(self.images)
        self.labels = self.module(self.pixels).argmax(1)
        self.classes = self.labels.cpu().numpy()

    def step_size(self, eps: float) -> float:
        return PATH_LENGTH * eps / self.steps

    def foolbox(self) -> Call:
        import foolbox

        model = foolbox.PyTorchModel(self.module, (0, 1), self.workload.device)
        attack = foolbox.attacks.LinfPGD(rel_stepsize=PATH_LENGTH / self.steps, steps=self.steps)
        return lambda: attack(model, self.pixels, self.labels, epsilons=self.eps)[1]

    def torchattacks(self) -> Call:
        from torchattacks import PGD

        attacks = [PGD(self.module, eps, self.step_size(eps), self.steps) for eps in self.eps]
        return lambda: [attack(self.pixels, self.labels) for attack in attacks]

    def robust_accuracies(self, output: Output) -> list[float]:
        """Return the fraction of images that is still right at each eps, and check distances."""
        batches = output
        if isinstance(output, jp.Robustness):
            adversarial = np.asarray(output.adversarial)
            batches = [
                np.where(flipped[:, None, None, None], adversarial, self.images)
                for flipped in output.flipped
            ]
        accuracies = []
        for eps, batch in zip(self.eps, batches, strict=True):
            pixels = batch if torch.is_tensor(batch) else self.workload.tensor(np.asarray(batch))
            if not (pixels - self.pixels).abs().max() <= eps + 1e-6:
                raise AssertionError(f"An example is further than {eps:g} away; not timing it.")
            accuracies.append(float((self.module(pixels).argmax(1) == self.labels).float().mean()))
        return accuracies

    def case(
        self, title: str, contenders: Mapping[str, Contender], *, at_least_as_strong: bool
    ) -> Case:
        """Make the Case. With `at_least_as_strong`, its check fails if a peer fools more images."""

        def check(outputs: dict[str, Output]) -> dict[str, str]:
            accuracies = {name: self.robust_accuracies(output) for name, output in outputs.items()}
            lowest = np.min(list(accuracies.values()), 0)
            if at_least_as_strong and (accuracies[OURS] > lowest + ACCURACY_MARGIN).any():
                raise AssertionError(
                    f"Our attack is weaker, with survivors {accuracies}; not timing it."
                )
            return {
                name: "survive: " + " ".join(f"{accuracy:.1%}" for accuracy in curve)
                for name, curve in accuracies.items()
            }

        radii = ", ".join(f"{eps:.3g}" for eps in self.eps)
        count = len(self.images)
        return Case(f"{title}, {count} images, eps {radii}", count, contenders, check)


def pgd(workload: Workload, *, early_exit: bool) -> Case:
    """PGD. With `early_exit`, ours has its defaults. Without it, all do the same work."""
    problem = _Problem(workload, 16, [1 / 255])

    def ours() -> list[AnyArray]:
        return [
            jp.pgd(
                workload.model,
                problem.images,
                problem.classes,
                eps=eps,
                steps=problem.steps,
                step_size=None if early_exit else problem.step_size(eps),
                early_exit=early_exit,
            ).adversarial
            for eps in problem.eps
        ]

    def theirs(module: nn.Module) -> list[Tensor]:
        return [
            reference.pgd(
                module,
                problem.pixels,
                problem.labels,
                eps=eps,
                steps=problem.steps,
                step_size=problem.step_size(eps),
            ).adversarial
            for eps in problem.eps
        ]

    contenders = {
        OURS: after_conversion(workload, ours),
        "foolbox": problem.foolbox,
        "torchattacks": problem.torchattacks,
    }
    if not early_exit:
        contenders |= torch_contenders(workload, theirs)
    return problem.case(f"PGD-{problem.steps}", contenders, at_least_as_strong=early_exit)


def apgd(workload: Workload) -> Case:
    """APGD, for all its steps. On each form of the module, the baseline is torchattacks' APGD."""
    problem = _Problem(workload, 8, [1 / 255])
    (eps,) = problem.eps
    steps = problem.steps

    def ours() -> list[AnyArray]:
        attack = jp.apgd(
            workload.model, problem.images, problem.classes, eps=eps, steps=steps, early_exit=False
        )
        return [attack.adversarial]

    def theirs(module: nn.Module) -> list[Tensor]:
        from torchattacks import APGD

        return [APGD(module, eps=eps, steps=steps)(problem.pixels, problem.labels)]

    contenders = {OURS: after_conversion(workload, ours), **torch_contenders(workload, theirs)}
    return problem.case(f"APGD-{steps}", contenders, at_least_as_strong=True)


def fool(workload: Workload) -> Case:
    """Fooling, for all its steps, toward the class after the predicted one."""
    problem = _Problem(workload, 8, [1 / 255])
    (eps,) = problem.eps
    pixels = problem.pixels
    targets = (problem.labels + 1) % workload.model.class_count()
    settings: dict[str, Any] = {
        "eps": eps,
        "steps": problem.steps,
        "lr": eps / 4,
        "goal": "log",
        "projected": True,
    }

    def ours() -> Tensor:
        classes = targets.cpu().numpy()
        attack = jp.fool(workload.model, problem.images, classes, early_exit=False, **settings)
        return workload.tensor(np.asarray(attack.adversarial))

    def theirs(module: nn.Module) -> Tensor:
        start = torch.zeros_like(pixels)
        return reference.fool(module, pixels, targets, start=start, **settings).adversarial

    def check(outputs: dict[str, Tensor]) -> None:
        clean_logits = problem.module(pixels)
        gains = {
            name: (problem.module(adversarial) - clean_logits).gather(1, targets[:, None]).cpu()
            for name, adversarial in outputs.items()
        }
        for name, gain in gains.items():
            require_close(f"{name}'s gain in the target's logit", gain, gains["plain"], 0.1)

    contenders = {OURS: after_conversion(workload, ours), **torch_contenders(workload, theirs)}
    return Case(f"{len(pixels)} images × {problem.steps} steps", len(pixels), contenders, check)


def curve(workload: Workload) -> Case:
    """Robust accuracy under PGD at several radii."""
    problem = _Problem(workload, 1000, [0.05, 0.1, 0.2, 0.3])

    def ours() -> jp.Robustness:
        return jp.robustness(
            workload.model, problem.images, problem.classes, eps=problem.eps, attack="pgd"
        )

    contenders = {
        OURS: after_conversion(workload, ours),
        "foolbox": problem.foolbox,
        "torchattacks": problem.torchattacks,
    }
    return problem.case("a curve by pgd", contenders, at_least_as_strong=True)
