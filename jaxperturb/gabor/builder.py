"""Lays a network out as a graph, with PyTorch's names and first values for its weights."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat
from math import prod
from typing import Any, NamedTuple

import numpy as np

from jaxperturb.model.graph import INPUT, Graph, Layer, Node
from jaxperturb.ops.gabor import rotated_grids
from jaxperturb.ops.windows import Window

# In training, the graph reads its random key under this name, among the weights.
KEY = "<key>"
Draw = Callable[[np.random.Generator, tuple[int, ...]], Any]


class Entry(NamedTuple):
    """An item of the state dict.

    Attributes:
        shape: PyTorch's.
        role: "parameter", "statistic", "constant" or "counter". The graph reads the first two.
        draw: Its first value.
        axes: The order of PyTorch's axes in the graph's array. Any others have length 1.
    """

    shape: tuple[int, ...]
    role: str
    draw: Draw
    axes: tuple[int, ...] = (0,)

    def _order(self) -> list[int]:
        return [*self.axes, *(a for a in range(len(self.shape)) if a not in self.axes)]

    def from_torch(self, array: Any) -> np.ndarray:
        moved = np.asarray(array, np.float32).transpose(self._order())
        return np.ascontiguousarray(moved.reshape(moved.shape[: len(self.axes)]))

    def to_torch(self, array: Any) -> np.ndarray:
        padded = np.asarray(array).reshape([self.shape[axis] for axis in self._order()])
        return padded.transpose(np.argsort(self._order())).copy()


class Norm(NamedTuple):
    """A BatchNorm, whose batch `moments` are that node's value in training."""

    name: str
    moments: str
    momentum: float


def _fixed(value: Any) -> Draw:
    return lambda random, shape: np.broadcast_to(value, shape)


def _uniform(fan_in: int) -> Draw:
    return lambda random, shape: random.uniform(-1, 1, shape) / fan_in**0.5


def _normal(std: float = 1) -> Draw:
    return lambda random, shape: std * random.standard_normal(shape, np.float32)


class Builder:
    """Each method adds a layer after the node `x`, and returns the new node's name."""

    def __init__(
        self, input_shape: Sequence[int], families: Sequence[int], orientations: int, training: bool
    ) -> None:
        self.orientations, self.training = orientations, training
        self._families: Iterator[int] = chain(families, repeat(0))
        self.shapes = {INPUT: tuple(input_shape)}
        self.nodes: list[Node] = []
        self.layers: list[Layer] = []
        self.entries: dict[str, Entry] = {}
        self.norms: list[Norm] = []

    def graph(self) -> Graph:
        return Graph(self.shapes[INPUT], tuple(self.nodes), self.nodes[-1].name, tuple(self.layers))

    def node(self, op: str, *inputs: str, shape: Sequence[int] = (), **settings: Any) -> str:
        name, shape = f"{op} {len(self.nodes)}", tuple(shape) or self.shapes[inputs[0]]
        if min(shape) < 1:
            raise ValueError(f"Images of {self.shapes[INPUT][:2]} are too small for this network.")
        self.nodes.append(Node(name, op, inputs, shape, tuple(settings.items())))
        self.shapes[name] = shape
        return name

    def named(self, name: str, kind: str, x: str) -> str:
        """Makes `x` the output of a named layer."""
        *size, channels = self.shapes[x]
        shape = (1, channels, *size)
        order = tuple(axis for axis in [*range(2, len(shape)), 1] if shape[axis] > 1)
        self.layers.append(Layer(name, kind, x, shape, order))
        return x

    def _parameter(self, key: str, shape: tuple[int, ...], draw: Draw, *axes: int) -> str:
        self.entries[key] = Entry(shape, "parameter", draw, axes or (0,))
        return key

    def conv(
        self,
        name: str,
        x: str,
        outputs: int,
        size: int = 3,
        stride: int = 1,
        padding: int | None = None,
        *,
        bias: bool = True,
        kaiming: bool = False,
    ) -> str:
        """A convolution, or a Gabor layer while `families` last. `kaiming` is torchvision's."""
        margin = size // 2 if padding is None else padding
        window = Window((size, size), (stride, stride), ((margin, margin), (margin, margin)))
        *plane, inputs = self.shapes[x]
        shape = (*window.output_size(plane), outputs)
        if families := next(self._families):
            weights = self._gabor_weights(name, inputs, outputs, size, families)
            settings = {"window": window, "orientations": self.orientations}
            return self.named(
                name, "GaborLayer", self.node("gabor", x, *weights, shape=shape, **settings)
            )
        usual = _uniform(inputs * size**2)
        first = _normal((2 / (outputs * size**2)) ** 0.5) if kaiming else usual
        weights = [
            self._parameter(f"{name}.weight", (outputs, inputs, size, size), first, 2, 3, 1, 0)
        ]
        if bias:
            weights.append(
                self._parameter(f"{name}.bias", (outputs,), _fixed(0) if kaiming else usual)
            )
        return self.named(
            name, "Conv2d", self.node("conv", x, *weights, shape=shape, window=window, groups=1)
        )

    def _gabor_weights(
        self, name: str, inputs: int, outputs: int, size: int, families: int
    ) -> list[str]:
        count = families * self.orientations
        bank = [
            self._parameter(f"{name}.{part}", (families, 1, 1, 1), _normal())
            for part in ("Lambdas", "psis", "sigmas", "gammas_y")
        ]
        bank.append(self._parameter(f"{name}.alphas", (count, 1, 1), _normal()))
        thetas, x, y = rotated_grids((size, size), self.orientations)
        grids = {"x": x[None], "y": y[None], "x_sq": x[None] ** 2, "y_sq": y[None] ** 2}
        for part, value in {"thetas": thetas, **grids}.items():
            self.entries[f"{name}.{part}"] = Entry(value.shape, "constant", _fixed(value))
        shape = (outputs, inputs * count, 1, 1)
        return [self._parameter(f"{name}.conv1x1.weight", shape, _uniform(shape[1]), 1, 0), *bank]

    def linear(self, name: str, x: str, outputs: int) -> str:
        if len(self.shapes[x]) == 3:  # PyTorch flattens channels first
            height, width, channels = self.shapes[x]
            x = self.node("transpose", x, shape=(channels, height, width), axes=(0, 3, 1, 2))
            x = self.node("reshape", x, shape=(prod(self.shapes[x]),), to=(prod(self.shapes[x]),))
        (inputs,) = self.shapes[x]
        weight = self._parameter(f"{name}.weight", (outputs, inputs), _uniform(inputs), 1, 0)
        bias = self._parameter(f"{name}.bias", (outputs,), _uniform(inputs))
        return self.named(name, "Linear", self.node("linear", x, weight, bias, shape=(outputs,)))

    def batch_norm(self, name: str, x: str, momentum: float = 0.1) -> str:
        shape, eps = self.shapes[x][-1:], 1e-5
        affine = [
            self._parameter(f"{name}.{p}", shape, _fixed(v))
            for p, v in (("weight", 1), ("bias", 0))
        ]
        running = f"{name}.running_mean", f"{name}.running_var"
        for key, value in zip(running, (0, 1), strict=True):
            self.entries[key] = Entry(shape, "statistic", _fixed(value))
        self.entries[f"{name}.num_batches_tracked"] = Entry((), "counter", _fixed(0))
        if not self.training:
            return self.named(
                name, "BatchNorm2d", self.node("batch_norm", x, *running, *affine, eps=eps)
            )
        both = self.node("train_batch_norm", x, *affine, eps=eps)
        self.norms.append(Norm(name, self.node("item", both, shape=shape, index=1), momentum))
        return self.node("item", both, index=0)

    def dropout(self, x: str, rate: float) -> str:
        if not (self.training and rate):
            return x
        return self.node("dropout", x, KEY, rate=rate, stream=len(self.nodes))

    def relu(self, x: str) -> str:
        return self.node("relu", x)

    def max_pool(self, x: str, size: int = 2, padding: int = 0) -> str:
        window = Window((size, size), (2, 2), ((padding, padding), (padding, padding)))
        *plane, channels = self.shapes[x]
        return self.node("max_pool", x, shape=(*window.output_size(plane), channels), window=window)

    def average(self, x: str) -> str:
        return self.node("mean", x, shape=self.shapes[x][-1:], axes=(1, 2))
