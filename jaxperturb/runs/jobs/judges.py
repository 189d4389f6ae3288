"""`attack --judge`: the columns and the table of how examples carry over to other models."""

from collections import Counter
from collections.abc import Mapping

import jax
import numpy as np

from jaxperturb.attack.transfer import Transfer, transfer
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.fingerprints import model_fingerprint
from jaxperturb.runs.job import Row
from jaxperturb.viz.wording import rate_cell


class Judges:
    """Other models by name, which have the attacked model's outputs and channels."""

    def __init__(self, model: Classifier, judges: Mapping[str, Classifier]) -> None:
        self.models = dict(judges)
        for name, judge in judges.items():
            theirs, ours = (_outputs_and_channels(m) for m in (judge, model))
            if theirs != ours:
                raise ValueError(f"The judge {name} has {theirs}, and the attacked model {ours}.")
        self.columns = [f"{what}_on_{name}" for name in judges for what in ("already", "success")]

    def settings(self) -> Row:
        digests = {name: model_fingerprint(judge) for name, judge in self.models.items()}
        return {"judges": digests} if digests else {}

    def __call__(
        self, images: np.ndarray, examples: list, goals: np.ndarray, targeted: bool, **noise: object
    ) -> dict[str, Transfer]:
        """Each judge's verdicts on a batch. `noise` is the key and the ids."""
        return {
            name: jax.device_get(
                transfer(judge, images, examples, goals, targeted=targeted, **noise)  # type: ignore[arg-type]
            )
            for name, judge in self.models.items()
        }

    @staticmethod
    def cells(verdicts: Mapping[str, Transfer], row: int) -> Row:
        return {
            f"{what}_on_{name}": getattr(verdict, what)[row]
            for name, verdict in verdicts.items()
            for what in ("already", "success")
        }

    def count(self, row: Row) -> Counter[str]:
        """What one row adds to the summary's numbers."""
        counts = Counter[str]()
        for name in self.models:
            is_counted = not row[f"already_on_{name}"]
            counts[f"attacked_on_{name}"] = int(is_counted)
            counts[f"successes_on_{name}"] = int(is_counted and row[f"success_on_{name}"])
        return counts

    def table(self, counts: Counter[str]) -> list[list[str]]:
        """The successes on each model, among the images that needed an attack there."""
        if not self.models:
            return []
        suffixes = {"the attacked model": ""} | {name: f"_on_{name}" for name in self.models}
        rows = [
            [name, rate_cell(counts[f"successes{end}"], counts[f"attacked{end}"])]
            if counts[f"attacked{end}"]
            else [name, "no image needed an attack"]
            for name, end in suffixes.items()
        ]
        return [["model", "successes (95% interval)"], *rows]


def _outputs_and_channels(model: Classifier) -> str:
    channels = (model.input_shape or "HWC")[2]
    return f"{model.class_count()} {model.head().task} outputs and {channels} channel(s)"
