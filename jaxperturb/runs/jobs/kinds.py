"""Telling whether a method explains, attacks or defends, by what it returns."""

from collections.abc import Sequence

import numpy as np

from jaxperturb.attack.result import Attack
from jaxperturb.defend.certificate import Certificate
from jaxperturb.defend.removal import Defence
from jaxperturb.engine.declaration import Declaration
from jaxperturb.engine.settings import Settings
from jaxperturb.explain.explanation import Explanation
from jaxperturb.io.inputs import Input
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.batches import read_batch
from jaxperturb.runs.job import ids_of
from jaxperturb.runtime.chunks import part_of

RESULT_TYPES = Explanation, Attack, Defence, Certificate


def result_type_of(
    method: Declaration, model: Classifier, inputs: Sequence[Input], settings: Settings
) -> type:
    """One of the `RESULT_TYPES`, from the annotation, or else from a call on one image."""
    returned = method.result_type
    if returned is None or not returned.__module__.startswith("jaxperturb"):
        returned = type(_trial(method, model, inputs, settings))
    for result_type in RESULT_TYPES:
        if issubclass(returned, result_type):
            return result_type
    raise ValueError(
        f"{method.name} returns {returned.__name__}, and a run takes a method that returns an "
        "Explanation, an Attack, a Defence or a Certificate. Explanation.from_maps and "
        "Attack.from_images make those from arrays."
    )


def _trial(
    method: Declaration, model: Classifier, inputs: Sequence[Input], settings: Settings
) -> object:
    method.refuse_unknown(settings)
    batches = (read_batch([item], model) for item in inputs)
    batch = next((batch for batch in batches if batch.readable), None)
    if batch is None:
        raise ValueError("None of the images could be read.")
    head, targets = model.head(batch.images.shape[1:]), None
    # A class index serves an explainer and an attack alike. A regression has nothing that does.
    if method.takes_targets and head.task != "regression":
        targets = head.top(np.asarray(model(batch.images)))
    options = {"key": 0, "ids": ids_of(batch.readable), "progress": part_of(None, 0, 1, 1)}
    return method.call(model, batch.images, targets, **options | settings)
