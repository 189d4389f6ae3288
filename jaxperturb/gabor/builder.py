"""Building a network directly as a graph, with PyTorch's names and initial weights."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from jaxperturb.model.entries import Entry, Role
from jaxperturb.model.graph import INPUT, Graph, Layer, Node
from jaxperturb.model.network import BatchNorm
from jaxperturb.ops.gabor import narrow_start, rotated_grids
from jaxperturb.ops.windows import Window
from jaxperturb.types import GaborStart

# In training, the graph finds the random key for dropout among its weights, under this name.
DROPOUT_KEY = "<key>"
# The authors' names for λ, ψ, σ and γ, of which a Gabor layer has one for each family.
FAMILY_PARAMETERS = ("Lambdas", "psis", "sigmas", "gammas_y")
_BATCH_NORM_EPS = 1e-5

# Takes a random generator and a shape, and returns the initial value of a weight.
Initializer = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


def _constant(value: ArrayLike) -> Initializer:
    return lambda random, shape: np.broadcast_to(np.asarray(value, np.float32), shape)


def _uniform(fan_in: int) -> Initializer:
    """PyTorch's default for convolutions and linear layers: uniform within ±1/√fan_in."""
    return lambda random, shape: random.uniform(-1, 1, shape) / fan_in**0.5


def _normal(std: float = 1) -> Initializer:
    return lambda random, shape: std * random.standard_normal(shape, np.float32)


def _square_window(size: int, stride: int, padding: int) -> Window:
    return Window((size, size), (stride, stride), ((padding, padding), (padding, padding)))


class Builder:
    """Collects the nodes of a graph, and the entries of its state dict.

    Each layer's method takes the name `x` of its input node, and returns the name of its output.

    Args:
        input_shape: (H, W, C) of one image.
        families: For each of the first convolutions, the number of families of the Gabor layer
            that replaces it. 0 keeps the convolution.
        orientations: The number of angles in a family.
        start: How the Gabor filters start.
        training: Whether to build dropout and BatchNorm as in PyTorch's train mode.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        families: Sequence[int],
        orientations: int,
        start: GaborStart,
        training: bool,
    ) -> None:
        self._remaining_families = iter(families)
        self._orientations = orientations
        self._start = start
        self._training = training
        self.shapes = {INPUT: tuple(input_shape)}
        self.nodes: list[Node] = []
        self.layers: list[Layer] = []
        self.entries: dict[str, Entry] = {}
        self.initializers: dict[str, Initializer] = {}
        self.batch_norms: list[BatchNorm] = []

    def graph(self) -> Graph:
        """Return the graph, whose output is the last node."""
        return Graph(self.shapes[INPUT], tuple(self.nodes), self.nodes[-1].name, tuple(self.layers))

    def node(self, op: str, *inputs: str, shape: Sequence[int] = (), **settings: object) -> str:
        """Add one operator call. Without a `shape`, its output has the shape of its first input."""
        name = f"{op} {len(self.nodes)}"
        shape = tuple(shape) or self.shapes[inputs[0]]
        if min(shape) < 1:
            raise ValueError(f"Images of {self.shapes[INPUT][:2]} are too small for this network.")
        self.nodes.append(Node(name, op, inputs, shape, tuple(settings.items())))
        self.shapes[name] = shape
        return name

    def name_layer(self, name: str, module_type: str, x: str) -> str:
        """Make `x` the output of a named layer, which methods such as Grad-CAM can then read."""
        *size, channels = self.shapes[x]
        torch_shape = (1, channels, *size)
        channels_last = [*range(2, len(torch_shape)), 1]
        stored_axes = tuple(axis for axis in channels_last if torch_shape[axis] > 1)
        self.layers.append(Layer(name, module_type, x, torch_shape, stored_axes))
        return x

    def _entry(self, key: str, shape: tuple[int, ...], role: Role, value: ArrayLike) -> str:
        """Add a tensor that is not trained."""
        self.entries[key] = Entry(shape, role)
        self.initializers[key] = _constant(value)
        return key

    def _parameter(
        self,
        key: str,
        shape: tuple[int, ...],
        initialize: Initializer,
        axes: tuple[int, ...] = (0,),
    ) -> str:
        self.entries[key] = Entry(shape, "parameter", axes)
        self.initializers[key] = initialize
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
        """Add a convolution, or the Gabor layer that replaces it.

        The default `padding` is half the size. `kaiming` initialises it as torchvision's networks
        do, with a normal distribution that is scaled by the fan-out, and a bias of zero.
        """
        window = _square_window(size, stride, size // 2 if padding is None else padding)
        *input_size, inputs = self.shapes[x]
        shape = (*window.output_size(input_size), outputs)
        if families := next(self._remaining_families, 0):
            weights = self._gabor_weights(name, inputs, outputs, window, families)
            y = self.node(
                "gabor", x, *weights, shape=shape, window=window, orientations=self._orientations
            )
            return self.name_layer(name, "GaborLayer", y)

        if kaiming:
            initial_weight = _normal((2 / (outputs * size**2)) ** 0.5)
            initial_bias = _constant(0)
        else:
            initial_weight = initial_bias = _uniform(inputs * size**2)
        kernel_shape = (outputs, inputs, size, size)
        weights = [self._parameter(f"{name}.weight", kernel_shape, initial_weight, (2, 3, 1, 0))]
        if bias:
            weights.append(self._parameter(f"{name}.bias", (outputs,), initial_bias))
        y = self.node("conv", x, *weights, shape=shape, window=window, groups=1)
        return self.name_layer(name, "Conv2d", y)

    def _gabor_weights(
        self, name: str, inputs: int, outputs: int, window: Window, families: int
    ) -> list[str]:
        """Add a Gabor layer's entries, and return the keys that the "gabor" operator takes."""
        filter_count = families * self._orientations
        bank = []
        narrow = narrow_start(families, window.size, window.stride).reshape(4, -1, 1, 1, 1)
        for parameter, values in zip(FAMILY_PARAMETERS, narrow, strict=True):
            initialize = _constant(values) if self._start == "narrow" else _normal()
            bank.append(self._parameter(f"{name}.{parameter}", values.shape, initialize))
        bank.append(self._parameter(f"{name}.alphas", (filter_count, 1, 1), _normal()))

        # The graph computes these grids by itself, but the authors' state dicts hold them.
        thetas, x, y = rotated_grids(window.size, self._orientations)
        x, y = x[None], y[None]
        for key, grid in {"thetas": thetas, "x": x, "y": y, "x_sq": x**2, "y_sq": y**2}.items():
            self._entry(f"{name}.{key}", grid.shape, "constant", grid)

        responses = inputs * filter_count
        mixing = self._parameter(
            f"{name}.conv1x1.weight", (outputs, responses, 1, 1), _uniform(responses), (1, 0)
        )
        return [mixing, *bank]

    def linear(self, name: str, x: str, outputs: int) -> str:
        """Add a linear layer. A feature map is flattened for it as in PyTorch, channels first."""
        if len(self.shapes[x]) == 3:
            height, width, channels = self.shapes[x]
            x = self.node("transpose", x, shape=(channels, height, width), axes=(0, 3, 1, 2))
            flat = (prod(self.shapes[x]),)
            x = self.node("reshape", x, shape=flat, to=flat)
        (inputs,) = self.shapes[x]
        weight = self._parameter(f"{name}.weight", (outputs, inputs), _uniform(inputs), (1, 0))
        bias = self._parameter(f"{name}.bias", (outputs,), _uniform(inputs))
        y = self.node("linear", x, weight, bias, shape=(outputs,))
        return self.name_layer(name, "Linear", y)

    def batch_norm(self, name: str, x: str, momentum: float = 0.1) -> str:
        """Add a BatchNorm. `momentum` has PyTorch's meaning: the weight of the newest batch."""
        shape = self.shapes[x][-1:]
        weight = self._parameter(f"{name}.weight", shape, _constant(1))
        bias = self._parameter(f"{name}.bias", shape, _constant(0))
        mean = self._entry(f"{name}.running_mean", shape, "statistic", 0)
        variance = self._entry(f"{name}.running_var", shape, "statistic", 1)
        self._entry(f"{name}.num_batches_tracked", (), "counter", 0)
        if not self._training:
            y = self.node("batch_norm", x, mean, variance, weight, bias, eps=_BATCH_NORM_EPS)
            return self.name_layer(name, "BatchNorm2d", y)
        output_and_moments = self.node("train_batch_norm", x, weight, bias, eps=_BATCH_NORM_EPS)
        moments = self.node("item", output_and_moments, shape=shape, index=1)
        self.batch_norms.append(BatchNorm(moments, mean, variance, momentum))
        return self.node("item", output_and_moments, index=0)

    def dropout(self, x: str, probability: float) -> str:
        """Add dropout, in training only. Each one draws from its own stream of random numbers."""
        if not self._training or probability == 0:
            return x
        return self.node("dropout", x, DROPOUT_KEY, rate=probability, stream=len(self.nodes))

    def relu(self, x: str) -> str:
        return self.node("relu", x)

    def max_pool(self, x: str, size: int = 2, padding: int = 0) -> str:
        """Add a max-pool with a stride of 2."""
        window = _square_window(size, 2, padding)
        *input_size, channels = self.shapes[x]
        shape = (*window.output_size(input_size), channels)
        return self.node("max_pool", x, shape=shape, window=window)

    def global_average_pool(self, x: str) -> str:
        return self.node("mean", x, shape=self.shapes[x][-1:], axes=(1, 2))
