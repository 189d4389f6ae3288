"""Perturb images through a classifier, in JAX."""

from jaxperturb import losses
from jaxperturb.attack.apgd import APGD, apgd
from jaxperturb.attack.fool import Fool, fool
from jaxperturb.attack.pgd import PGD, pgd
from jaxperturb.attack.robustness import Robustness, robustness
from jaxperturb.attack.search import Attack
from jaxperturb.classifier import Classifier
from jaxperturb.engine.custom import optimize
from jaxperturb.engine.loop import Optimized
from jaxperturb.engine.method import State, Task
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.grad_cam import grad_cam
from jaxperturb.explain.meaningful import MeaningfulPerturbation, meaningful_perturbation
from jaxperturb.explain.pixel_mask import PixelMask, pixel_mask
from jaxperturb.io.images import UnreadableImageError, load_images, save_image
from jaxperturb.io.models import load_model, save_model
from jaxperturb.preprocessing import Preprocessing

__all__ = [
    "APGD",
    "PGD",
    "Attack",
    "Classifier",
    "Explanation",
    "Fool",
    "MeaningfulPerturbation",
    "Optimized",
    "PixelMask",
    "Preprocessing",
    "Robustness",
    "State",
    "Task",
    "UnreadableImageError",
    "apgd",
    "fool",
    "grad_cam",
    "load_images",
    "load_model",
    "losses",
    "meaningful_perturbation",
    "optimize",
    "pgd",
    "pixel_mask",
    "robustness",
    "save_image",
    "save_model",
]
