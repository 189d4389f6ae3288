"""A model and images, ready for both frameworks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.io.images import sample_images
from jaxperturb.ops.devices import default_device
from torch_bridge.modules import Scores
from torch_bridge.random_weights import randomize
from torch_bridge.reference import Normalized
from torch_bridge.zoo import Source


@dataclass(frozen=True)
class Workload:
    """Everything is built on first use, so a process holds only what its contender needs."""

    name: str
    random_weights: bool
    size: tuple[int, ...] | None = None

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
        return tb.convert(**vars(self.source))

    @cached_property
    def module(self) -> nn.Module:
        return Normalized(Scores(self.source.module), self.source.mean, self.source.std)

    def images(self, count: int) -> np.ndarray:
        return sample_images(self.source.input_shape, count)

    def tensor(self, images: np.ndarray) -> torch.Tensor:
        return torch.tensor(images, device=self.device).permute(0, 3, 1, 2).contiguous()
