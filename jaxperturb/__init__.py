"""Perturb images through a classifier, in JAX."""

from typing import Any

from jaxperturb import losses
from jaxperturb.attack.apgd import APGD, apgd
from jaxperturb.attack.fool import Fool, fool
from jaxperturb.attack.patch import Patch, train_patch
from jaxperturb.attack.patch_trial import PatchTrial, try_patch
from jaxperturb.attack.pgd import PGD, pgd
from jaxperturb.attack.placement import apply_patch
from jaxperturb.attack.robustness import Robustness, robustness
from jaxperturb.attack.search import Attack
from jaxperturb.classifier import Classifier
from jaxperturb.datasets import Dataset
from jaxperturb.defend.defended import defended
from jaxperturb.defend.inpainter import Inpainter, fill_holes
from jaxperturb.defend.removal import Defence, locate_patch, remove_patch
from jaxperturb.engine.custom import optimize
from jaxperturb.engine.loop import Optimized
from jaxperturb.engine.method import State, Task
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.extremal import ExtremalPerturbation, extremal_perturbation
from jaxperturb.explain.grad_cam import grad_cam
from jaxperturb.explain.meaningful import MeaningfulPerturbation, meaningful_perturbation
from jaxperturb.explain.pixel_mask import PixelMask, pixel_mask
from jaxperturb.explain.scores import Scores, score_maps
from jaxperturb.gabor.lipschitz import gabor_lipschitz, sigma_regularizer
from jaxperturb.gabor.network import GaborNetwork
from jaxperturb.gabor.training import Recipe, Training, train
from jaxperturb.io.images import UnreadableImageError, fit_boxes, load_images, save_image
from jaxperturb.io.models import load_model, save_model
from jaxperturb.io.patches import load_patch, save_patch
from jaxperturb.io.sweep_job import contact_sheet
from jaxperturb.ops.gabor import gabor_filters
from jaxperturb.preprocessing import Preprocessing
from jaxperturb.sweeps import Sweep, sweep

__all__ = [
    "APGD",
    "PGD",
    "Attack",
    "Classifier",
    "Dataset",
    "Defence",
    "Explanation",
    "ExtremalPerturbation",
    "Fool",
    "GaborNetwork",
    "Inpainter",
    "MeaningfulPerturbation",
    "Optimized",
    "Patch",
    "PatchTrial",
    "PixelMask",
    "Preprocessing",
    "Recipe",
    "Robustness",
    "Scores",
    "State",
    "Sweep",
    "Task",
    "Training",
    "UnreadableImageError",
    "apgd",
    "apply_patch",
    "contact_sheet",
    "defended",
    "extremal_perturbation",
    "fill_holes",
    "fit_boxes",
    "fool",
    "gabor_filters",
    "gabor_lipschitz",
    "grad_cam",
    "load_images",
    "load_model",
    "load_patch",
    "locate_patch",
    "losses",
    "meaningful_perturbation",
    "optimize",
    "pgd",
    "pixel_mask",
    "remove_patch",
    "robustness",
    "save_image",
    "save_model",
    "save_patch",
    "score_maps",
    "sigma_regularizer",
    "sweep",
    "train",
    "train_patch",
    "try_patch",
]


def __getattr__(name: str) -> Any:
    """Flax is optional, and only `GaborLayer` needs it."""
    if name != "GaborLayer":
        raise AttributeError(f"module 'jaxperturb' has no attribute {name!r}")
    try:
        from jaxperturb.gabor.layer import GaborLayer
    except ImportError as error:
        raise ImportError(
            "GaborLayer needs Flax, and a JAX that Flax supports. The extra `flax` installs both."
        ) from error
    return GaborLayer
