"""Every method again in plain PyTorch, as the tests' oracle and as the speed baseline.

It shares no maths with the JAX side, or it could not catch a mistake there. Images are
(N, C, H, W) in [0, 1], and `model` maps them to logits. Settings mean what they do in the
function of the same name in `jaxperturb`.
"""

from torch_bridge.reference.attacks import AttackResult, apgd, fool, pgd
from torch_bridge.reference.certificates import double_masking, mask_table
from torch_bridge.reference.extremal import extremal_perturbation
from torch_bridge.reference.frames import frame_mask
from torch_bridge.reference.gabor import GaborLayer
from torch_bridge.reference.grad_cam import grad_cam
from torch_bridge.reference.masks import MaskResult, meaningful_perturbation, pixel_mask
from torch_bridge.reference.normalized import Normalized
from torch_bridge.reference.patches import locate_patch, train_patch

__all__ = [
    "AttackResult",
    "GaborLayer",
    "MaskResult",
    "Normalized",
    "apgd",
    "double_masking",
    "extremal_perturbation",
    "fool",
    "frame_mask",
    "grad_cam",
    "locate_patch",
    "mask_table",
    "meaningful_perturbation",
    "pgd",
    "pixel_mask",
    "train_patch",
]
