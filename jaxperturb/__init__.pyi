from . import losses
from .attack.apgd import APGD, apgd
from .attack.fool import Fool, fool
from .attack.patch import Patch, train_patch
from .attack.patch_trial import PatchTrial, try_patch
from .attack.pgd import PGD, pgd
from .attack.placement import apply_patch
from .attack.robustness import Robustness, robustness
from .attack.search import Attack
from .defend.defended import defended
from .defend.inpainter import Inpainter, fill_holes
from .defend.removal import Defence, locate_patch, remove_patch
from .engine.custom import optimize
from .engine.loop import Optimized
from .engine.method import State, Task
from .explain.explanation import Explanation
from .explain.extremal import ExtremalPerturbation, extremal_perturbation
from .explain.grad_cam import grad_cam
from .explain.meaningful import MeaningfulPerturbation, meaningful_perturbation
from .explain.pixel_mask import PixelMask, pixel_mask
from .explain.scores import Scores, score_maps
from .gabor.layer import GaborLayer
from .gabor.lipschitz import gabor_lipschitz, sigma_regularizer
from .gabor.network import GaborNetwork
from .io.boxes import fit_boxes
from .io.datasets import Dataset
from .io.images import UnreadableImageError, load_images, save_image
from .io.models import load_model, save_model
from .io.patches import load_patch, save_patch
from .model.classifier import Classifier
from .model.preprocessing import Preprocessing
from .ops.gabor import gabor_filters
from .runs.jobs.sweep import contact_sheet
from .runs.run_files import run_files
from .runs.saved_run import SavedRun, load_run
from .sweeps import Sweep, sweep
from .training.epochs import train
from .training.result import Training
from .training.settings import Recipe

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
    "GaborLayer",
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
    "SavedRun",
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
    "load_run",
    "locate_patch",
    "losses",
    "meaningful_perturbation",
    "optimize",
    "pgd",
    "pixel_mask",
    "remove_patch",
    "robustness",
    "run_files",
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
