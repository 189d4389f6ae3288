"""Our attacks beside pyautoattack and Foolbox, for strength and speed, on the same images.

Ours run twice, and the first call includes compilation. Every example is checked against its
radius and judged by the PyTorch module.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.measure import match_frameworks, timed
from benchmarks.robust_networks import NAMES, Subject, subject
from benchmarks.tables import print_table
from benchmarks.workload import torch_device
from jaxperturb.attack.norms import AnyNormName
from jaxperturb.cli.options import fractions
from torch_bridge.conversion.precision import full_float32

PEER = "pyautoattack"
ORDERS = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}
# Our name for each part of AutoAttack is the peer's too.
PARTS = "apgd-ce", "apgd-t", "fab-t", "square"
DEFENCES: dict[str, Callable[[jp.Classifier], jp.Classifier]] = {
    "none": lambda model: model,
    "JPEG, quality 75": jp.JPEG(),
    "3 bits": jp.BitDepth(),
    "Gaussian noise, σ = 0.05": jp.GaussianNoise(),
    "resize and pad": jp.ResizeAndPad(),
}


def _least_distances(case: Subject, adversarial: Tensor, norm: AnyNormName) -> np.ndarray:
    """Each example's distance if the module gets it wrong, and otherwise infinity."""
    pixels, labels = case.tensors()
    adversarial = adversarial.to(pixels.device)
    distances = torch.linalg.vector_norm((adversarial - pixels).flatten(1), ORDERS[norm], 1)
    with full_float32():
        is_wrong = case.module(adversarial).argmax(1) != labels
    return torch.where(is_wrong, distances, np.inf).cpu().numpy()


def _survivors(
    case: Subject, adversarial: Tensor, norm: AnyNormName, radii: Sequence[float]
) -> str:
    least = _least_distances(case, adversarial, norm)
    least[_least_distances(case, case.tensors()[0], norm) == 0] = 0
    return ", ".join(str((least > eps * (1 + 1e-4) + 1e-6).sum()) for eps in radii)


def _peer_curve(case: Subject, attack: str, norm: AnyNormName, radii: Sequence[float]) -> Tensor:
    """Run the peer from the smallest radius up. It skips the images that have fallen."""
    from pyautoattack import AutoAttack

    adversarial, labels = case.tensors()
    # Its default batch would leave a card idle.
    batch = len(labels) if labels.is_cuda else 250
    for eps in sorted(radii):
        peer = AutoAttack(
            case.module, norm=norm.capitalize(), eps=eps, seed=0, device=torch_device()
        )
        if attack in PARTS:
            peer.attacks_to_run = [attack]
        adversarial = peer.run_standard_evaluation(adversarial, labels, batch_size=batch)[
            0
        ].detach()
    return adversarial


def curves(
    case: Subject,
    attacks: Sequence[str],
    norm: AnyNormName,
    radii: Sequence[float],
    *,
    with_peer: bool,
    repeats: bool,
) -> Iterator[list[str]]:
    """Yield a row for each attack. "auto" and "autoattack" share the peer's standard version."""
    peers: dict[str, tuple[float, Tensor]] = {}
    for attack in attacks:
        run = partial(jp.robustness, case.model, case.images, case.labels, attack=attack)
        first_seconds, curve = timed(partial(run, eps=radii, norm=norm))
        seconds = timed(partial(run, eps=radii, norm=norm))[0] if repeats else first_seconds
        ours = _survivors(case, tb.to_batch(curve.adversarial), norm, radii)
        row = [attack, ours, f"{first_seconds:.1f}", f"{seconds:.1f}" if repeats else ""]
        if with_peer:
            version = attack if attack in PARTS else "standard"
            if version not in peers:
                peers[version] = timed(partial(_peer_curve, case, version, norm, radii))
            peer_seconds, adversarial = peers[version]
            theirs = _survivors(case, adversarial, norm, radii)
            row += [theirs, f"{peer_seconds:.1f} ({peer_seconds / seconds:.1f}x)"]
        yield row


def least_distances(case: Subject, norm: AnyNormName) -> Iterator[list[str]]:
    """Yield the median distance of the images that are right, by ours and Foolbox's 100 steps."""
    import foolbox

    pixels, labels = case.tensors()
    is_right = (case.module(pixels).argmax(1) == labels).cpu().numpy()
    wrapped = foolbox.PyTorchModel(case.module, (0, 1), torch_device())

    def ours(steps: int = 100) -> Tensor:
        found = jp.min_norm(case.model, case.images, case.labels, norm=norm, steps=steps)
        return tb.to_batch(found.adversarial)

    def theirs(name: str) -> Callable[[], Tensor]:
        attack = getattr(foolbox.attacks, name)(steps=100)
        return lambda: attack(wrapped, pixels, labels, epsilons=None)[0]

    title = "LInf" if norm == "linf" else norm.capitalize()
    peers = [f"{title}FMNAttack", *(["DDNAttack"] if norm == "l2" else [])]
    ours(steps=30)
    calls: dict[str, Callable[[], Tensor]] = {"jaxperturb": ours}
    calls["jaxperturb, 30 steps"] = partial(ours, steps=30)
    for name, call in (calls | {name: theirs(name) for name in peers}).items():
        seconds, adversarial = timed(call)
        median = np.median(_least_distances(case, adversarial, norm)[is_right])
        yield [norm, name, f"{median:.4g}", f"{seconds:.1f}"]


def defences(case: Subject, eps: float) -> Iterator[list[str]]:
    for name, defend in DEFENCES.items():
        curve = jp.robustness(defend(case.model), case.images, case.labels, eps=eps)
        yield [name, f"{curve.clean_accuracy:.1%}", f"{curve.accuracy[0]:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.robustness", description=__doc__)
    add = parser.add_argument
    add("table", choices=["curves", "least", "defences"])
    add("network", choices=NAMES)
    add("--data", type=Path, required=True, help="MNIST's root, a CIFAR-10 .npz, or photographs")
    add("--weights", type=Path, help="the state dict; a CIFAR network is trained if it is missing")
    add("--count", type=int, default=100)
    add("--eps", nargs="+", default=[], help="by default the network's usual L∞ radius")
    add("--norms", nargs="+", choices=ORDERS, default=["linf"])
    add("--attacks", nargs="+", choices=["auto", "autoattack", *PARTS], default=["auto"])
    add("--no-peer", action="store_true")
    add("--once", action="store_true", help="compare with our first call, and make no second")
    options = parser.parse_args()
    match_frameworks()
    case = subject(options.network, options.data, options.weights, options.count)
    radii = fractions("eps", options.eps) or [case.eps]
    if options.table == "defences":
        print_table(["Defence", "Clean", "Attacked"], defences(case, radii[0]))
    elif options.table == "least":
        rows = [row for norm in options.norms for row in least_distances(case, norm)]
        print_table(["Norm", "Attack", "Median distance", "Seconds"], rows)
    else:
        for norm in options.norms:
            found = curves(
                case,
                options.attacks,
                norm,
                radii,
                with_peer=not options.no_peer,
                repeats=not options.once,
            )
            print_table(["Attack", "Survivors", "First call", "Seconds", PEER, "Seconds"], found)


if __name__ == "__main__":
    main()
