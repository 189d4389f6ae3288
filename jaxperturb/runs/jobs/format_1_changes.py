"""Which methods give other results than they did in run folders of format 1.

Such a run can be read, but not resumed, since its rows would be mixed with new ones.
"""

from jaxperturb.engine.declaration import DEFAULT_PRESET, Declaration
from jaxperturb.engine.settings import Settings
from jaxperturb.explain.grad_cam import GradCam, grad_cam
from jaxperturb.explain.mask_method import PUBLISHED_SIDE
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.fitting import input_shape_of


def explainer_changed(
    model: Classifier, method: Declaration, settings: Settings, has_boxes: bool
) -> str | None:
    """Why an explainer with these settings computes something else now, if it does."""
    shape = input_shape_of(model)
    if has_boxes and min(shape[:2]) != PUBLISHED_SIDE:
        return "the pointing game's tolerance now follows the image's size"
    if method.function is grad_cam:
        chosen = GradCam.for_model(model, shape, settings.get("layer"), settings.get("preset"))
        return "Grad-CAM now takes another layer of this network" if chosen.is_early else None
    is_default = settings.get("preset") in (None, DEFAULT_PRESET, "fine")
    return f"the defaults of {method.name} have changed" if is_default else None


def attack_changed(model: Classifier) -> str | None:
    """Why an attack on this model has other verdicts now, if it has."""
    return "a stochastic model is now judged on many draws" if model.stochastic else None


def defence_changed(settings: Settings) -> str | None:
    """Why the patch defence with these settings finds something else now, if it does."""
    if settings.get("preset") == "published" and settings.get("max_patches", 1) == 1:
        return None
    return "the patch defence now finds more patches"
