"""Signs of masked gradients, after Athalye, Carlini and Wagner (ICML 2018)."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxperturb.attack.norms import NORMS
from jaxperturb.attack.search import Attacker, Found, succeeds
from jaxperturb.ops.noise import sample_keys
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.chunks import map_chunks

NOISE_TRIES = 8
# With fewer robust images than this, a level curve may well be chance.
_PLATEAU_IMAGES = 20


@pytree
class _Noise:
    key: Array
    eps: Any
    norm: str = static(default="linf")


@jax.jit
def _add_noise(noise: _Noise, chunk: tuple[Array, Array]) -> Array:
    ball = NORMS[noise.norm]

    def one_image(image: Array, key: Array) -> Array:
        furthest = noise.eps * ball.direction(ball.draw(key, image.shape))
        return ball.project(image + furthest, image, noise.eps)

    return jax.vmap(one_image)(chunk[0], sample_keys(noise.key, chunk[1]))


def noise_flips(attacker: Attacker, norm: str, eps: np.float32, found: Found) -> np.ndarray:
    """Which survivors random noise flips. Those examples are put into `found`."""
    tasks, survivors = attacker.tasks, found.score < np.inf
    for number in range(NOISE_TRIES):
        if not len(rows := np.flatnonzero(found.score < np.inf)):
            break
        noise = _Noise(jax.random.fold_in(attacker.key, 2**31 + number), eps, norm)
        arrays = tasks.image[rows], attacker.ids[rows]
        noisy = map_chunks(_add_noise, noise, arrays, attacker.capacity, size=attacker.chunk)
        logits = attacker.logits(noisy, rows)
        hits = succeeds(tasks.head, logits, tasks.target[rows], targeted=False)
        found.adversarial[rows[hits]], found.logits[rows[hits]] = noisy[hits], logits[hits]
        found.score[rows[hits]] = np.inf
    return survivors & (found.score == np.inf)


def signs_of_masking(
    norm: str,
    eps: np.ndarray,
    robust: np.ndarray,
    nonfinite: np.ndarray,
    zero_gradient: np.ndarray,
    flipped_by_noise: np.ndarray,
) -> list[str]:
    """A sentence for each sign, from the arrays of a `Robustness`."""
    counts = {
        "had NaN or infinite gradients, and do not count as robust": nonfinite.any(0).sum(),
        "survived an attack that ended on a gradient of zero": zero_gradient.sum(),
        "fell to random noise after the gradient attacks had failed": flipped_by_noise.sum(),
    }
    signs = [f"{count} image(s) {what}." for what, count in counts.items() if count]
    largest, survivors = eps.max(), robust[eps.argmax()].sum()
    if norm == "linf" and largest >= 0.5 and survivors:
        signs.append(f"{survivors} image(s) survive an eps that can turn them plain grey.")
    halves = (eps > 0) & (eps <= largest / 2)
    if survivors >= _PLATEAU_IMAGES and survivors < robust.sum(1).max():
        for level in eps[halves & (robust.sum(1) == survivors)][:1]:
            signs.append(
                f"The accuracy stops falling: it is the same at {level:g} and {largest:g}."
            )
    return signs
