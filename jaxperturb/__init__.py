"""Perturb images through a classifier, in JAX."""

from jaxperturb import losses
from jaxperturb.classifier import Classifier
from jaxperturb.engine.custom import optimize
from jaxperturb.engine.loop import Optimized
from jaxperturb.engine.method import State, Task
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.grad_cam import grad_cam
from jaxperturb.explain.meaningful import MeaningfulPerturbation, meaningful_perturbation
from jaxperturb.explain.pixel_mask import PixelMask, pixel_mask
from jaxperturb.io.images import UnreadableImageError, load_images
from jaxperturb.io.models import load_model, save_model
from jaxperturb.preprocessing import Preprocessing

__all__ = [
    "Classifier",
    "Explanation",
    "MeaningfulPerturbation",
    "Optimized",
    "PixelMask",
    "Preprocessing",
    "State",
    "Task",
    "UnreadableImageError",
    "grad_cam",
    "load_images",
    "load_model",
    "losses",
    "meaningful_perturbation",
    "optimize",
    "pixel_mask",
    "save_model",
]
