"""Going through the radii of a robustness curve, and keeping what each image came to."""

import numpy as np

from jaxperturb.attack.attacker import Attacker
from jaxperturb.attack.best import Best
from jaxperturb.attack.ensemble import Ensemble
from jaxperturb.attack.masking import noise_flips
from jaxperturb.runtime.chunks import part_of
from jaxperturb.types import Progress


class RadiusSearch:
    """Finds the least of the rising `radii` at which each image flips. All arrays are (N,).

    Attributes:
        examples: Each image's example from that radius, or else the image.
        flipped_at: That radius, or infinity.
        nonfinite_at: The least radius at which it had a NaN or infinite gradient, or infinity.
        zero_gradient, flipped_by_noise, flipped_by_square: As in `Robustness`.
    """

    def __init__(
        self, attacker: Attacker, ensemble: Ensemble, radii: np.ndarray, *, tries_noise: bool
    ) -> None:
        self._attacker = attacker
        self._ensemble = ensemble
        self._radii = radii
        self._tries_noise = tries_noise
        count = len(attacker.ids)
        self.examples = Best.untouched(attacker.tasks)
        self.flipped_at, self.nonfinite_at = np.full((2, count), np.inf)
        flags = np.zeros((3, count), bool)
        self.zero_gradient, self.flipped_by_noise, self.flipped_by_square = flags

    def _attack(self, radius: np.float32, rows: np.ndarray, progress: Progress) -> Best:
        """Attack these rows at one radius, and note what came of it."""
        best = Best.untouched(self._attacker.tasks)
        self.flipped_by_square |= self._ensemble.run(self._attacker, radius, rows, best, progress)
        self.zero_gradient |= best.zero_gradient & best.survives
        if self._tries_noise and radius == self._radii[-1] and radius > 0:
            norm = self._ensemble.norm
            self.flipped_by_noise = noise_flips(self._attacker, norm, radius, rows, best)
        fell = np.flatnonzero(~best.survives)
        self.examples.confirm(fell, best.adversarial[fell], best.logits[fell], best.distance[fell])
        # An example may lie within a smaller radius than it was found for.
        holding = np.searchsorted(self._radii, np.minimum(best.distance[fell], radius))
        self.flipped_at[fell] = self._radii[holding]
        self.nonfinite_at[best.nonfinite] = np.minimum(self.nonfinite_at, radius)[best.nonfinite]
        return best

    def run(self, progress: Progress | None, *, downward: bool) -> None:
        """Go up until an image flips, or `downward` until it survives.

        A success is cheap, and a failure costs every step. Going down, an image has one failure.
        """
        is_open = np.ones(len(self.flipped_at), bool)
        for index, radius in enumerate(self._radii[::-1] if downward else self._radii):
            rows = np.flatnonzero(is_open & (self.flipped_at > radius))
            best = self._attack(radius, rows, part_of(progress, index, 1, len(self._radii)))
            if downward:  # a failure without a finite gradient shows nothing
                is_open[rows] = (~best.survives | best.nonfinite)[rows]
        self.examples.restore(self._attacker.tasks, self.examples.survives)
