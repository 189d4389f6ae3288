"""Each attack beside its PyTorch reference, from the same start."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import nn

from jaxperturb import APGD, PGD, Classifier, Fool, State
from jaxperturb.attack.method import LOSSES, AttackMethod
from jaxperturb.attack.norms import NORMS
from jaxperturb.engine.settings import Settings
from jaxperturb.runtime.chunks import take_rows
from torch_bridge import reference
from torch_bridge.conversion.modules import pixels_for
from torch_bridge.report import Check, Results, largest_error, typical_error
from torch_bridge.validation.parity import METHOD_TOLERANCE


@partial(jax.jit, static_argnames="steps")
def _record_attack(
    method: AttackMethod, model: Classifier, images: Array, classes: Array, eps: float, steps: int
) -> tuple[Array, dict[str, Array]]:
    """The last points, and (images, steps) of each step's point, gradient and terms."""

    def one_image(image: Array, target: Array, key: Array) -> tuple:
        def take_step(state: State, _: None) -> tuple[State, dict[str, Array]]:
            batch = jax.tree.map(lambda leaf: leaf[None], state)
            gradient, terms = take_rows(method.measure(model, batch, None, None, jnp.ones(1)), 0)
            recorded = {"point": state.params, "gradient": gradient, **terms}
            return method.update(state, gradient, terms)[0], recorded

        start = method.init(model, image, target, key, eps=eps)
        state, path = jax.lax.scan(take_step, start, length=steps)
        return method.finish(state.params, state.task), path

    return jax.vmap(one_image)(images, classes, jax.random.split(jax.random.key(0), len(images)))


def replay_attack(
    method: PGD | Fool,
    model: Classifier,
    module: nn.Module,
    images: np.ndarray,
    classes: np.ndarray,
    eps: float,
) -> tuple[Results, Results]:
    """Our last point, gradient and margin, and the reference's from the same start.

    Only the gradient's direction counts, so it is scaled to length 1.
    """
    last, path = jax.device_get(_record_attack(method, model, images, classes, eps, method.steps))
    ours = {
        "adversarial": last,
        "gradient": path["gradient"][:, -1],
        "margin": path["margin"][:, -1],
    }
    pixels, first = pixels_for(module, images), pixels_for(module, path["point"][:, 0])
    labels = torch.tensor(classes, device=pixels.device).long()
    common: Settings = {"eps": eps, "steps": method.steps}
    if isinstance(method, Fool):
        common |= {"lr": method.lr, "goal": method.goal, "projected": method.projected}
        result = reference.fool(module, pixels, labels, start=first - pixels, **common)
    else:
        common |= {"step_size": method.step_size, "norm": method.norm, "targeted": method.targeted}
        result = reference.pgd(
            module, pixels, labels, loss=LOSSES[int(method.loss)], start=first, **common
        )
    lead = result.logits.gather(1, labels[:, None]) - result.logits.scatter(
        1, labels[:, None], -torch.inf
    )
    theirs = {
        "adversarial": result.adversarial.movedim(1, -1).cpu().numpy(),
        "gradient": result.gradient.movedim(1, -1).cpu().numpy(),
        "margin": (1 if method.targeted else -1) * lead.amin(1).cpu().numpy(),
    }
    for side in ours, theirs:
        side["gradient"] = np.asarray(jax.vmap(NORMS["l2"].direction)(side["gradient"]))
    return ours, theirs


def _apgd_checks(
    model: Classifier,
    module: nn.Module,
    images: np.ndarray,
    classes: np.ndarray,
    eps: float,
    tolerance: float,
) -> Iterator[Check]:
    """Check APGD's path, and its last gradient.

    Two runs diverge as soon as rounding flips one gradient's sign, so the reference is given our
    gradients. Our last one is checked at its own point, through PGD's reference.
    """
    steps = 12  # enough for several checkpoints
    _, path = jax.device_get(_record_attack(APGD(steps=steps), model, images, classes, eps, steps))
    pixels = pixels_for(module, images)
    points, ascents = (pixels_for(module, a).unbind(1) for a in (path["point"], -path["gradient"]))
    measured = zip(pixels.new_tensor(-path["loss"].T), ascents, strict=True)
    theirs = reference.apgd(lambda x: next(measured), pixels, points[0], eps=eps, steps=steps)
    apart = (torch.stack(theirs[:-1]) - torch.stack(points)).abs().max()
    yield Check(f"apgd path of {steps} steps", float(apart) / eps, METHOD_TOLERANCE)

    labels = torch.tensor(classes, device=pixels.device).long()
    last = reference.pgd(module, pixels, labels, eps=eps, steps=1, start=points[-1]).gradient
    gradients = path["gradient"][:, -1], jnp.asarray(last.movedim(1, -1).cpu().numpy())
    directions = map(jax.vmap(NORMS["l2"].direction), gradients)
    yield Check("apgd gradient", typical_error(*directions), tolerance)


def attack_checks(
    model: Classifier, module: nn.Module, images: np.ndarray, tolerance: float
) -> Iterator[Check]:
    # The runner-up class, at which cross-entropy does not saturate in float32.
    classes, eps = np.argsort(model(images))[:, -2], 4 / 255
    methods: dict[str, PGD | Fool] = {"pgd": PGD(steps=1), "fool": Fool(steps=1, lr=eps)}
    for label, method in methods.items():
        ours, theirs = replay_attack(method, model.frozen(), module, images, classes, eps)
        yield Check(
            f"{label} margin", largest_error(ours["margin"], theirs["margin"]), METHOD_TOLERANCE
        )
        yield Check(
            f"{label} gradient", typical_error(ours["gradient"], theirs["gradient"]), tolerance
        )
        moved = float(np.abs(ours["adversarial"] - theirs["adversarial"]).mean() / eps)
        yield Check(f"{label} update", moved, tolerance)
    yield from _apgd_checks(model.frozen(), module, images, classes, eps, tolerance)
