"""Signs of masked gradients, after Athalye, Carlini and Wagner (ICML 2018)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.attack.attacker import Attacker
from jaxperturb.attack.best import Best
from jaxperturb.attack.norms import NORMS
from jaxperturb.attack.result import succeeds
from jaxperturb.ops.noise import sample_keys
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.chunks import map_chunks

NOISE_TRIES = 8
# The tries are numbered from here, far above the attacks' own attempts.
_FIRST_TRY = 2**31
# With fewer robust images than this, a level curve may well be chance.
_PLATEAU_IMAGES = 20
# AutoAttack warns where Square takes more than this fraction of the images.
_SQUARE_GAIN = 0.002


@pytree
class _Noise:
    key: Array
    eps: np.float32
    norm: str = static(default="linf")


@jax.jit
def _add_noise(noise: _Noise, chunk: tuple[Array, Array]) -> Array:
    """Move each image to a random point on the surface of its ball."""
    ball, (images, ids) = NORMS[noise.norm], chunk

    def one_image(image: Array, key: Array) -> Array:
        furthest = jnp.float32(noise.eps) * ball.direction(ball.draw(key, image.shape))
        return ball.project(image + furthest, image, jnp.float32(noise.eps))

    return jax.vmap(one_image)(images, sample_keys(noise.key, ids))


def noise_flips(
    attacker: Attacker, norm: str, eps: np.float32, rows: np.ndarray, best: Best
) -> np.ndarray:
    """Try random noise on these rows' survivors, and return which it flips. They go into `best`."""
    tasks, survived_attacks = attacker.tasks, best.survives
    for number in range(NOISE_TRIES):
        rows = rows[best.survives[rows]]
        if not len(rows):
            break
        noise = _Noise(jax.random.fold_in(attacker.key, _FIRST_TRY + number), eps, norm)
        arrays = tasks.image[rows], attacker.ids[rows]
        noisy = map_chunks(_add_noise, noise, arrays, attacker.capacity, size=attacker.chunk)
        logits = attacker.logits(noisy, rows)
        hits = succeeds(tasks.head, logits, tasks.target[rows], targeted=False)
        best.confirm(rows[hits], noisy[hits], logits[hits], np.full(hits.sum(), eps))
    return survived_attacks & ~best.survives


def signs_of_masking(
    norm: str,
    eps: np.ndarray,
    robust: np.ndarray,
    nonfinite: np.ndarray,
    zero_gradient: np.ndarray,
    flipped_by_noise: np.ndarray,
    flipped_by_square: np.ndarray,
) -> list[str]:
    """A sentence for each sign, from the arrays of a `Robustness`."""
    counts = {
        "had NaN or infinite gradients, and do not count as robust": nonfinite.any(0).sum(),
        "survived an attack that ended on a gradient of zero": zero_gradient.sum(),
        "fell to random noise after the gradient attacks had failed": flipped_by_noise.sum(),
    }
    signs = [f"{count} image(s) {what}." for what, count in counts.items() if count]
    if flipped_by_square.mean() > _SQUARE_GAIN:
        signs.append(
            f"{flipped_by_square.sum()} image(s) fell only to a search without gradients. More "
            "`queries` may find more."
        )
    largest, survivors = eps.max(), robust[eps.argmax()].sum()
    if norm == "linf" and largest >= 0.5 and survivors:
        signs.append(f"{survivors} image(s) survive an eps that can turn them plain grey.")
    robust_counts = robust.sum(1)
    has_fallen = survivors < robust_counts.max()
    # Radii of at most half the largest, at which no more images survive than at the largest.
    plateau = eps[(eps > 0) & (eps <= largest / 2) & (robust_counts == survivors)]
    if survivors >= _PLATEAU_IMAGES and has_fallen and len(plateau):
        signs.append(
            f"The accuracy stops falling: it is the same at {plateau[0]:g} and {largest:g}."
        )
    return signs
