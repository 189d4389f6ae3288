"""The panels of each kind of result's figure, which the commands and `plot` both draw."""

from collections.abc import Sequence
from functools import reduce

import cv2
import numpy as np
from PIL import Image

from jaxperturb.attack.patch import Patch
from jaxperturb.attack.patch_trial import PatchTrial
from jaxperturb.attack.result import Attack
from jaxperturb.checks import as_floats
from jaxperturb.defend.certificate import Certificate
from jaxperturb.defend.removal import Defence
from jaxperturb.engine.result import SHOWN_IMAGES, Result
from jaxperturb.explain.comparison import BASELINES, Comparison
from jaxperturb.explain.explanation import Explanation
from jaxperturb.sweeps import Sweep, SweepRun
from jaxperturb.types import AnyArray
from jaxperturb.viz import pictures
from jaxperturb.viz.pictures import Panel, PanelRow
from jaxperturb.viz.wording import as_typed

# A sheet of more runs is too big to look at. The table always has everything.
SHEET_RUNS = 48
_DEFENCE_STAGES = {
    "seams": "Seams\nwhite is abrupt",
    "detail": "Texture\nwhite is strong",
    "marked": "Threshold\nwhite is marked",
}


def _image_of(result: Result) -> np.ndarray:
    if result.images is None:
        raise ValueError(
            f"This {type(result).__name__} was made without its images, so it has no figure. "
            "Explanation.from_maps and Attack.from_images keep them."
        )
    return as_floats(result.images)


def _described(result: Result, logits: AnyArray) -> str:
    return result.head.describe(logits, result.class_names)


def explanation_panels(result: Explanation, perturbed_value: float | None = None) -> list[Panel]:
    """One image's panels. `perturbed_value` is the target's probability under the mask."""
    image = _image_of(result)

    def caption(value: AnyArray | float | None) -> str:
        return (
            "" if value is None else result.head.caption(result.targets, value, result.class_names)
        )

    kind = "Mask" if result.attribution is None and result.retained is None else "Saliency"
    panels = [
        Panel(f"Original\n{caption(result.probability)}", image),
        Panel(f"{kind}\n{'empty' if result.empty else 'white matters'}", result.saliency),
        Panel("Overlay\nyellow matters", pictures.overlay(image, result.saliency), True),
        Panel(f"Perturbed\n{caption(perturbed_value)}", result.perturbed),
    ]
    if result.attribution is not None:
        height, width, _ = image.shape
        signed = cv2.resize(np.asarray(result.attribution).sum(2), (width, height))
        panels.append(Panel("Attribution\nred for, blue against", pictures.signed_map(signed)))
    return panels


def comparison_panels(result: Comparison) -> list[Panel]:
    """One image, and what each method shows of it. The baselines are left out."""
    image, first = _image_of(result), result.explanations[result.names[0]]
    panels = [
        Panel(result.head.caption(first.targets, first.probability, result.class_names), image)
    ]
    for name in result.names[: -len(BASELINES)]:
        found = result.explanations[name]
        if found.retained is None:
            panels.append(Panel(name, pictures.overlay(image, found.saliency), True))
        else:
            panels.append(Panel(name, found.perturbed))
    return panels


def comparison_rows(images: Sequence[Sequence[Panel]]) -> list[PanelRow]:
    """Rows of `comparison_panels`, in which only the first names the methods."""
    first, *others = images
    untitled = [[image, *(p._replace(title="") for p in maps)] for image, *maps in others]
    return [PanelRow("", panels) for panels in (first, *untitled)]


def attack_panels(result: Attack) -> list[Panel]:
    image = _image_of(result)
    noise, gain = pictures.amplified(np.asarray(result.adversarial) - image)
    return [
        Panel(f"Original\n{_described(result, result.input_logits)}", image),
        Panel(f"Noise\n× {gain:.3g}, around grey", noise),
        Panel(f"Result\n{_described(result, result.logits)}", result.adversarial),
    ]


def trial_panels(result: PatchTrial, input_logits: AnyArray | None = None) -> list[Panel]:
    before = "" if input_logits is None else _described(result, input_logits)
    return [
        Panel(f"Original\n{before}", _image_of(result)),
        Panel(f"Patched\n{_described(result, result.logits)}", result.patched),
    ]


def defence_panels(result: Defence) -> list[Panel]:
    image, stages, head = _image_of(result), result.stages, result.head
    panels = [Panel(f"Input\n{_described(result, result.input_logits)}", image)]
    if "grad_cam" in stages:
        overlay = pictures.overlay(image, stages["grad_cam"])
        panels.append(Panel("Grad-CAM\nyellow matters", overlay, True))
    panels += [
        Panel(title, stages[name]) for name, title in _DEFENCE_STAGES.items() if name in stages
    ]
    boxes = result.patch_boxes()
    verdict = {0: "no patch", 1: "a patch"}.get(len(boxes), f"{len(boxes)} patches")
    prediction = head.cell_text(head.cell(result.predictions), result.class_names)
    candidate = reduce(pictures.boxed, [result.candidate, *boxes[1:]], image)
    return [
        *panels,
        Panel(f"Candidate\nscore {result.score:.2f}: {verdict}", candidate),
        Panel(f"Result\n{prediction}", result.restored),
    ]


def certificate_panels(result: Certificate) -> list[Panel]:
    image, head = _image_of(result), result.head
    answer = head.cell_text(head.cell(result.predictions), result.class_names)
    verdict = "Certified" if result.certified else "Not certified"
    reason = "holds under all masks" if result.certified else "lost under the grey"
    return [
        Panel(f"Input\n{_described(result, result.input_logits)}", image),
        Panel(f"With the defence\n{answer}", image),
        Panel(f"{verdict}\n{reason}", pictures.greyed_out(image, result.failed_masks)),
    ]


def patch_panels(patch: Patch) -> list[Panel]:
    """The patch on white, as its PNG shows it."""
    opacity = np.asarray(patch.mask)[..., None]
    return [Panel(f"Patch\nfor {patch.target_name}", opacity * patch.pixels + 1 - opacity)]


def run_panel(run: SweepRun, image: np.ndarray, row: int) -> Panel:
    """What one run of a sweep made of one image, with a caption."""
    result, scores = run.result, run.scores
    if isinstance(result, Attack):
        noise, _ = pictures.amplified(np.asarray(result.adversarial[row]) - image)
        return Panel("fooled" if result.success[row] else "not fooled", noise)
    if isinstance(result, Defence):
        return Panel(f"score {result.score[row]:.2f}", result.restored[row])
    if isinstance(result, Certificate):
        verdict = "certified" if result.certified[row] else "not certified"
        return Panel(verdict, pictures.greyed_out(image, result.failed_masks[row]))
    if not isinstance(result, Explanation):
        raise ValueError(f"A contact sheet cannot show a {type(result).__name__}.")
    caption = f"ins {scores.insertion[row]:.2f}  del {scores.deletion[row]:.2f}" if scores else ""
    return Panel(caption, pictures.overlay(image, result.saliency[row]), True)


def run_title(run: SweepRun, swept: Sweep) -> str:
    """A line for each swept setting, and one for the seed if there are several."""
    has_several_seeds = len({other.seed for other in swept.runs}) > 1
    settings = run.settings | {"seed": run.seed} if has_several_seeds else run.settings
    return "\n".join(f"{name} {as_typed(value)}" for name, value in settings.items())


def sweep_rows(swept: Sweep, rows: Sequence[int]) -> list[PanelRow]:
    """The images in `rows`, and below them what each run made of them."""
    rows = [row for row in rows if row < len(swept.images)]
    if not rows:
        raise ValueError(f"No image is selected. The sweep has {len(swept.images)}.")
    sheet = [PanelRow("image", [Panel("", swept.images[row]) for row in rows])]
    for run in swept.runs[:SHEET_RUNS]:
        panels = [run_panel(run, swept.images[row], row) for row in rows]
        sheet.append(PanelRow(run_title(run, swept), panels))
    return sheet


def contact_sheet(found: Sweep, rows: Sequence[int] = range(SHOWN_IMAGES)) -> Image.Image:
    """Draw a sweep as one picture, with a row for each of its first 48 runs.

    Args:
        found: From `sweep`, of an explainer, an attack or `remove_patch`.
        rows: The indices of the images, each of which gets a column. By default the first 8.

    Returns:
        A PIL image. `found.plot()` gives the same as a Matplotlib figure.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> swept = jp.sweep(jp.pgd, model, images, grid={"eps": [0.01, 0.1]})
        >>> jp.contact_sheet(swept).save("sheet.png")
    """
    return pictures.grid_of(sweep_rows(found, rows))
