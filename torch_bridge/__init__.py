"""The PyTorch side of jaxperturb.

`convert` and `load` turn a PyTorch classifier into a `jaxperturb.Classifier`, and `compare` checks
the result. `to_images` and `to_batch` carry images across, and `to_torch` takes a Classifier back.
"""

from jaxperturb.environment import leave_memory_for_pytorch
from torch_bridge.conversion.convert import convert
from torch_bridge.conversion.lowering.custom import register_lowering
from torch_bridge.conversion.origin import state_dict
from torch_bridge.errors import ConversionError, UnsupportedOperatorError
from torch_bridge.gabor_layer import GaborLayer
from torch_bridge.inpainters.loading import load_inpainter
from torch_bridge.loading.datasets import load_dataset, wordnet_ids
from torch_bridge.loading.load import load, load_source
from torch_bridge.loading.training_checkpoints import load_checkpoint, save_checkpoint
from torch_bridge.tensors import to_batch, to_images, to_jax, to_tensor
from torch_bridge.torch_module import to_torch
from torch_bridge.training import train_in_folder
from torch_bridge.validation.parity import Parity, compare

# JAX reads this when it makes its first array, which no import does.
leave_memory_for_pytorch()

__all__ = [
    "ConversionError",
    "GaborLayer",
    "Parity",
    "UnsupportedOperatorError",
    "compare",
    "convert",
    "load",
    "load_checkpoint",
    "load_dataset",
    "load_inpainter",
    "load_source",
    "register_lowering",
    "save_checkpoint",
    "state_dict",
    "to_batch",
    "to_images",
    "to_jax",
    "to_tensor",
    "to_torch",
    "train_in_folder",
    "wordnet_ids",
]
