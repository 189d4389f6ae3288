"""A user's own function of images as a defence, whether JAX can differentiate it or not."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import field
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxperturb.checks import check_choice, to_numpy
from jaxperturb.defend.inputs import InputDefender
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.fitting import input_shape_of
from jaxperturb.model.inputs import check_model
from jaxperturb.ops.noise import sample_keys
from jaxperturb.ops.nonsmooth import straight_through
from jaxperturb.pytrees import pytree, static
from jaxperturb.types import AnyArray

Transform = Callable[..., AnyArray]
# A function is called this often on the same images, in case only some calls draw noise.
_TRIALS = 8


def _takes_key(function: Transform) -> bool:
    return "key" in inspect.signature(function).parameters


@pytree
class OwnFunction(InputDefender):
    """What `transformed` has found out about a function.

    Attributes:
        function: `function(images)`, or `function(images, key=key)`.
        is_random: Whether it draws noise.
        on_host: Whether it is called with NumPy arrays, outside the compiled program.
        has_gradient: Whether its own gradient is used, and not the identity's.
    """

    function: Transform = field(metadata={"static": True})
    is_random: bool = static(default=False)  # type: ignore[misc]
    on_host: bool = static(default=False)
    has_gradient: bool = static(default=False)

    def call(self, images: AnyArray, keys: Array | None) -> AnyArray:
        """A function with a key gets one image at a time, so that its noise is that image's own."""
        if not _takes_key(self.function):
            return self.function(images)
        assert keys is not None
        if not self.on_host:
            return jax.vmap(lambda x, key: self.function(x[None], key=key)[0])(images, keys)
        pairs = zip(images, keys, strict=True)
        return np.stack([to_numpy(self.function(x[None], key=key))[0] for x, key in pairs])

    def _call_on_host(self, images: Array, key_data: Array | None) -> np.ndarray:
        has_keys = key_data is not None and _takes_key(self.function)
        keys = jax.random.wrap_key_data(key_data) if has_keys else None  # type: ignore[arg-type]
        return to_numpy(self.call(np.array(images), keys)).astype(np.float32)

    def transform(self, images: Array, keys: Array | None) -> Array:
        if self.has_gradient:
            return jnp.float32(self.call(images, keys))
        fixed = lax.stop_gradient(images)
        if not self.on_host:
            return straight_through(images, jnp.float32(self.call(fixed, keys)))
        # With the keys as an argument, XLA cannot take two draws of noise for the same call.
        key_data = None if keys is None else jax.random.key_data(keys)
        shape = jax.ShapeDtypeStruct(images.shape, jnp.float32)
        changed = jax.pure_callback(
            self._call_on_host, shape, fixed, key_data, vmap_method="sequential"
        )
        return straight_through(images, changed)


def _check_output(output: np.ndarray, images: np.ndarray) -> None:
    if output.shape != images.shape or output.dtype.kind != "f":
        raise ValueError(
            f"A defence returns floats in the shape that it gets, {images.shape}, and not "
            f"{output.dtype} {output.shape}."
        )
    if not np.abs(output).max() < 10:  # also if it is NaN
        raise ValueError(f"A defence returns pixels near [0, 1], not up to {np.abs(output).max()}.")


def _can_be_traced(function: Transform, images: np.ndarray, keys: Array) -> bool:
    try:
        jax.eval_shape(OwnFunction(function).call, images, keys)
    except Exception:  # NumPy, Pillow and PyTorch each refuse a traced array in their own way
        return False
    return True


def _has_useful_gradient(function: Transform, images: np.ndarray, keys: Array) -> bool:
    def total(x: Array) -> Array:
        return jnp.sum(OwnFunction(function).call(x, keys) * images)

    try:
        gradient = jax.grad(total)(images)
    except (ValueError, NotImplementedError):  # what JAX raises for an operation without one
        return False
    return bool(np.isfinite(gradient).all() and np.any(gradient))


def transformed(
    model: Classifier, function: Transform, *, gradient: Literal["own", "identity"] | None = None
) -> Classifier:
    """Put a model behind your own function of images, as one Classifier for attacks to adapt to.

    The function is first tried on noise. One that JAX cannot trace, such as NumPy, Pillow or
    PyTorch code, then runs on the host. One that draws noise makes the model stochastic.

    Args:
        model: The classifier. It needs an `input_shape`.
        function: Maps (N, H, W, C) pixels in [0, 1] to pixels of that shape, each image by itself.
            If it has a parameter `key`, it gets a JAX key for its noise, and results repeat.
        gradient: "own", or "identity", which passes the model's gradient through unchanged (BPDA).
            By default its own, unless that is missing, zero or not finite. Give "identity" if it is
            only partly useful, as where only some pixels are rounded.

    Returns:
        The defended Classifier.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((1, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)
        >>> defended = jp.transformed(model, lambda images: np.round(images * 10) / 10)
        >>> jp.pgd(defended, images, eps=0.1).success.tolist()
        [True]
    """
    check_model(model)
    if gradient is not None:
        check_choice("gradient", gradient, ["own", "identity"])
    images = np.random.default_rng(0).random((2, *input_shape_of(model)), np.float32)
    keys = sample_keys(jax.random.key(0), jnp.arange(len(images)))
    can_be_traced = _can_be_traced(function, images, keys)
    trial = OwnFunction(function, on_host=not can_be_traced)
    given = jnp.array if can_be_traced else np.array  # a copy, which the function may change
    first, *others = (to_numpy(trial.call(given(images), keys)) for _ in range(_TRIALS))
    _check_output(first, images)
    # A trace would freeze noise that comes from another source than the key.
    draws_by_itself = not all(np.array_equal(first, other) for other in others)
    on_host = draws_by_itself or not can_be_traced
    if gradient == "own" and on_host:
        raise ValueError(
            "The function has no gradient of its own. For that it must be JAX code, whose noise "
            "comes from a parameter `key`."
        )
    has_gradient = gradient == "own"
    if gradient is None and not on_host:
        has_gradient = _has_useful_gradient(function, images, keys)
    is_random = draws_by_itself or _takes_key(function)
    return OwnFunction(function, is_random, on_host, has_gradient)(model)
