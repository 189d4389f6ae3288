"""What `jaxperturb defend --method certified` computes and saves for each image."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from jaxperturb.checks import as_floats
from jaxperturb.defend.certificate import Certificate, certify_patch, describe_threat
from jaxperturb.defend.mask_set import check_maskable, mask_set, patch_bound
from jaxperturb.engine.declaration import declaration_of
from jaxperturb.engine.settings import Settings
from jaxperturb.io.inputs import Input
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.job import Job, Outcome, Row, Summary, accuracy_lines, all_settings, ids_of
from jaxperturb.runs.method_record import method_record
from jaxperturb.runtime.chunks import take_rows
from jaxperturb.types import Progress
from jaxperturb.viz import panels, pictures
from jaxperturb.viz.wording import rate


class CertifyJob(Job):
    """Runs a method such as `certify_patch`, against the inputs' labels if they have any."""

    waves = 4
    columns = (
        "label",
        "prediction",
        "prediction_name",
        "defended_prediction",
        "defended_prediction_name",
        "correct",
        "defended_correct",
        "certified",
        "passes",
    )
    verdicts = ("wrong with the defence", "not certified", "certified")
    legend = "Each image, and the masks under which the model is wrong, if there are any."

    def __init__(
        self,
        model: Classifier,
        method: Callable[..., object],
        seed: int = 0,
        settings: Settings | None = None,
    ) -> None:
        super().__init__(model)
        self.method = declaration_of(method)
        self.scores = {"passes": "How many masked copies were classified to decide the image."}
        options = all_settings(self.method, self.image_shape, settings or {})
        if self.method.function is certify_patch:
            # Bad settings are refused before a folder is made, and the folder records the size.
            check_maskable(model, self.image_shape)
            options["size"] = patch_bound(options["size"], self.image_shape)
            mask_set(self.image_shape, options["size"], options["masks"], options["patches"])
        self.options = options | {"key": seed}
        self.settings = {
            "command": "defend",
            "method": self.method.name,
            **method_record(self.method, options),
            "seed": seed,
        }

    def headline(self) -> str:
        if self.method.function is not certify_patch:
            return f"Certificates by {self.method.name}."
        threat = describe_threat(self.options["size"], self.options["patches"])
        return f"Double masking against {threat}, with {self.options['masks']} masks a side."

    def __call__(
        self, images: np.ndarray, inputs: Sequence[Input], progress: Progress
    ) -> Callable[[int], Outcome]:
        labels = self.labels(inputs)
        returned = self.method.call(
            self.model, images, labels, ids=ids_of(inputs), progress=progress, **self.options
        )
        found = replace(self.method.check_result(returned, Certificate, len(images)), images=images)
        return lambda row: self._outcome(take_rows(labels, row), found[row])

    def _outcome(self, label: np.ndarray | None, result: Certificate) -> Outcome:
        before = self.head.predict(np.asarray(result.input_logits))
        row = {
            **self.truth(label, before),
            **self.named("prediction", before),
            **self.named("defended_prediction", result.predictions),
            "defended_correct": self.truth(label, result.predictions).get("correct"),
            "certified": result.certified,
            "passes": result.passes,
        }
        image = as_floats(result.images)

        def figures() -> Mapping[str, Image.Image]:
            return {"figure": pictures.side_by_side(panels.certificate_panels(result))}

        masked = pictures.greyed_out(image, result.failed_masks)
        return Outcome(row, (pictures.small(image), pictures.small(masked)), figures)

    def verdict(self, row: Row) -> str:
        wrong, uncertified, certified = self.verdicts
        if row["certified"]:
            return certified
        return wrong if row["defended_correct"] is False else uncertified

    def caption(self, row: Row) -> str:
        before, after = self.words(row["prediction"]), self.words(row["defended_prediction"])
        return before if before == after else f"{before} → {after}"

    def finish(self, folder: Path, rows: Iterable[Row]) -> Summary:
        cells = [(row["certified"], row["correct"], row["defended_correct"]) for row in rows]
        certified, before, after = zip(*cells, strict=True)
        numbers = {"certified": sum(certified)}
        if None in after:
            line = (
                f"No patch can change the defence's answer on "
                f"{rate(sum(certified), len(certified), 'images')}. Without labels, that answer "
                "may be wrong."
            )
            return Summary([line], numbers)
        lines = [
            *accuracy_lines(before),
            *accuracy_lines(after, "Clean accuracy with the defence"),
            *accuracy_lines(certified, "Certified accuracy"),
        ]
        return Summary(
            lines, numbers | {"correct_before": sum(before), "correct_after": sum(after)}
        )
