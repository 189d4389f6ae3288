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
from jaxperturb.runtime.devices import default_device
from torch_bridge.conversion.modules import Scores
from torch_bridge.loading.datasets import load_dataset
from torch_bridge.loading.random_weights import randomize
from torch_bridge.loading.source import Source
from torch_bridge.reference import Normalized


@dataclass(frozen=True)
class Workload:
    """Everything is built on first use, so a process holds only what its contender needs."""

    name: str
    random_weights: bool
    size: tuple[int, ...] | None = None
    pictures: str | None = None
    data: Path | None = None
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
        """PyTorch runs wherever JAX does."""
        return "cuda" if default_device().platform == "gpu" else "cpu"

    @cached_property
    def model(self) -> jp.Classifier:
        return self.source.classifier()

    @cached_property
    def module(self) -> nn.Module:
        return Normalized(Scores(self.source.module), self.source.mean, self.source.std)

    def images(self, count: int) -> np.ndarray:
        if self.pictures is None:
            return sample_images(self.source.input_shape, count)
        if Path(self.pictures).is_dir():
            inputs = find_inputs([Path(self.pictures)])[0][:count]
            return jp.load_images([item.path for item in inputs], self.model)
        return load_dataset(self.pictures, root=self.data).images[:count] / np.float32(255)

    def tensor(self, images: np.ndarray) -> torch.Tensor:
        return torch.tensor(images, device=self.device).permute(0, 3, 1, 2).contiguous()
