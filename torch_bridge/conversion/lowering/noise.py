"""Operators that draw noise. A module with any of them becomes a stochastic Classifier."""

from jaxperturb.model.graph.node import KEYS
from torch_bridge.conversion.lowering.builder import Builder, NotLowerable, Operand, Value
from torch_bridge.conversion.lowering.registry import lowers


def _draw(b: Builder, distribution: str, shape: tuple[int, ...] | None = None) -> Value:
    """Add a draw that is each image's own. By default it has the shape of the operator's result."""
    if not b.traced_result.is_floating_point():
        raise NotLowerable("draws noise that is not floats")
    shape = tuple(b.traced_result.shape) if shape is None else shape
    # Noise in a feature map's shape is stored as that is, channels-last.
    axes = (0, 2, 3, 1) if len(shape) == 4 else range(len(shape))
    order = [axis for axis in axes if shape[axis] != 1]
    stored = tuple(shape[axis] for axis in order)
    settings = {"distribution": distribution, "to": stored, "number": len(b.nodes)}
    return b.apply("noise", [KEYS], shape, order, **settings)


def _scaled(b: Builder, noise: Value, scale: Operand | float, shift: Operand | float) -> Value:
    return b.elementwise("add", b.elementwise("mul", noise, scale), shift)


@lowers("randn", "randn_like")
def _standard_normal(b: Builder, *args: object, **kwargs: object) -> Value:
    return _draw(b, "normal")


@lowers("rand", "rand_like")
def _standard_uniform(b: Builder, *args: object, **kwargs: object) -> Value:
    return _draw(b, "uniform")


@lowers("normal.default", "normal_functional")
def _fill_normal(
    b: Builder, x: Operand, mean: float = 0, std: float = 1, **kwargs: object
) -> Value:
    return _scaled(b, _draw(b, "normal"), std, mean)


@lowers("normal")
def _normal(
    b: Builder, mean: Operand | float, std: Operand | float = 1, *args: object, **kwargs: object
) -> Value:
    """As in PyTorch, no gradient passes to the mean or to the deviation."""
    return b.elementwise("detach", _scaled(b, _draw(b, "normal"), std, mean))


@lowers("uniform")
def _fill_uniform(
    b: Builder, x: Operand, low: float = 0, high: float = 1, **kwargs: object
) -> Value:
    return _scaled(b, _draw(b, "uniform"), high - low, low)


def _coins(b: Builder, chance: Operand | float, shape: tuple[int, ...] | None = None) -> Value:
    is_heads = b.elementwise("lt", _draw(b, "uniform", shape), chance)
    return b.elementwise("cast", is_heads, dtype="float32")


@lowers("bernoulli")
def _bernoulli(
    b: Builder, x: Operand, chance: Operand | float | None = None, **kw: object
) -> Value:
    return _coins(b, x if chance is None else chance)


def _dropout(b: Builder, x: Operand, chance: float, shape: tuple[int, ...]) -> Value:
    kept = b.elementwise("mul", _coins(b, 1 - chance, shape), 1 / (1 - chance) if chance < 1 else 0)
    return b.elementwise("mul", x, kept)


@lowers("dropout")
def drop_values(b: Builder, x: Operand, chance: float, train: bool) -> Operand:
    return _dropout(b, x, chance, tuple(x.shape)) if train and chance else x


@lowers("feature_dropout")
def _drop_channels(b: Builder, x: Operand, chance: float, train: bool) -> Operand:
    return _dropout(b, x, chance, (*x.shape[:2], *[1] * (x.ndim - 2))) if train and chance else x
