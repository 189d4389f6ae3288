"""A model and images, ready for both frameworks."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.io.images import sample_images
from jaxperturb.io.inputs import find_inputs
from jaxperturb.ops.backend import default_device
from torch_bridge.conversion.modules import ScoresModule
from torch_bridge.loading.datasets import load_dataset
from torch_bridge.loading.random_weights import randomize
from torch_bridge.loading.source import Source
from torch_bridge.reference import Normalized


def torch_device() -> str:
    """The device for PyTorch, which runs wherever JAX does."""
    return "cuda" if default_device().platform == "gpu" else "cpu"


@dataclass(frozen=True)
class Workload:
    """What a case runs on.

    Everything is built on first use, so that a process holds only what its contender needs.

    Attributes:
        name: The model, as `torch_bridge.load` takes it.
        random_weights: Use random weights, and download nothing.
        size: The input's (H, W) or (H, W, C). None is the model's own.
        image_source: A folder of images, or the name of a data set. None takes crops of a sample.
        data_root: torchvision's root folder for that data set.
        count, eps, steps: Replace a case's own number of images, radii and steps, in the cases
            that allow it.
    """

    name: str
    random_weights: bool
    size: tuple[int, ...] | None = None
    image_source: str | None = None
    data_root: Path | None = None
    count: int | None = None
    eps: tuple[float, ...] | None = None
    steps: int | None = None

    @cached_property
    def source(self) -> Source:
        torch.manual_seed(0)
        source = tb.load_source(
            self.name, pretrained=not self.random_weights, input_shape=self.size
        )
        if self.random_weights:
            randomize(source)
        source.module.requires_grad_(False).to(self.device)
        return source

    @property
    def device(self) -> str:
        return torch_device()

    @cached_property
    def model(self) -> jp.Classifier:
        return self.source.classifier()

    @cached_property
    def module(self) -> nn.Module:
        """The PyTorch network, wrapped to take pixels in [0, 1] and to return only its scores."""
        return Normalized(ScoresModule(self.source.module), self.source.mean, self.source.std)

    def images(self, count: int) -> np.ndarray:
        """Return (count, H, W, C) pixels in [0, 1]."""
        if self.image_source is None:
            return np.ascontiguousarray(sample_images(self.source.input_shape, count))
        if Path(self.image_source).is_dir():
            inputs = find_inputs([Path(self.image_source)])[0][:count]
            return jp.load_images([item.path for item in inputs], self.model)
        return load_dataset(self.image_source, root=self.data_root).images[:count] / np.float32(255)

    def tensor(self, images: np.ndarray) -> torch.Tensor:
        """Return (N, H, W, C) images as an (N, C, H, W) tensor on the device."""
        return torch.tensor(images, device=self.device).permute(0, 3, 1, 2).contiguous()
