"""Models that are code: named layers in a plain JAX function, and Flax NNX modules as functions."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal

from jaxperturb.checks import typed_key
from jaxperturb.model.graph import INPUT, Layer, Step

# `(batch, key)` to logits.
Function = Callable[[Array, Array | None], Array]


def _trace(function: Function, image_shape: tuple[int, ...]) -> Any:
    # Without `jit`, the equations of jitted parts are laid out in line.
    with jax.disable_jit():
        image = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
        return jax.make_jaxpr(function)(image, jax.random.key(0))


def function_layers(function: Function, image_shape: tuple[int, ...]) -> tuple[Layer, ...]:
    """Values marked with `checkpoint_name`, and each feature map as "#" and its position."""
    jaxpr = _trace(function, image_shape).jaxpr
    from_image, calls, layers = {jaxpr.invars[0]}, Counter[str](), []
    for index, equation in enumerate(jaxpr.eqns):
        if not any(v in from_image for v in equation.invars if not isinstance(v, Literal)):
            continue
        from_image.update(equation.outvars)
        value = equation.outvars[0].aval if len(equation.outvars) == 1 else None
        if value is None or not jnp.issubdtype(value.dtype, jnp.floating):
            continue
        name, kind = f"#{index}", equation.primitive.name
        if kind == "name":
            name, _, kind = equation.params["name"].partition(":")
            calls[name] += 1
            name += f"@{calls[name] - 1}" * (calls[name] > 1)
        elif value.ndim != 4 or value.shape[0] != 1:
            continue
        order = tuple(axis for axis, size in enumerate(value.shape) if size != 1)
        layers.append(Layer(name, kind, str(index), value.shape, order))
    return tuple(layers)


def function_dataflow(function: Function, image_shape: tuple[int, ...]) -> tuple[Step, ...]:
    """`Graph.dataflow` for a function."""
    jaxpr = _trace(function, image_shape).jaxpr
    sources, steps = {jaxpr.invars[0]: INPUT}, []
    for index, equation in enumerate(jaxpr.eqns):
        inputs = tuple(None if isinstance(v, Literal) else sources.get(v) for v in equation.invars)
        if not any(inputs) or not equation.outvars:
            continue
        sources |= dict.fromkeys(equation.outvars, str(index))
        primitive, shape, parts = equation.primitive.name, equation.outvars[0].aval.shape, ()
        if primitive == "concatenate":
            parts = tuple(v.aval.shape[equation.params["dimension"]] for v in equation.invars)
        # A linear layer is a product too, but with a matrix that is the same for all images.
        is_linear = not inputs[-1] and equation.invars[-1].aval.ndim <= 3
        kinds = {"dot_general": "" if is_linear else "product", "conv_general_dilated": "conv"}
        steps.append(Step(str(index), inputs, shape, kinds.get(primitive, ""), parts))
    return tuple(steps)


def probe_function(
    function: Function, batch: Array, key: Array | None, nudges: Mapping[str, Array | None]
) -> tuple[Array, dict[str, Array]]:
    """`Graph.probe` for a function: its equations for one image, run under `vmap`."""
    traced = _trace(function, batch.shape[1:])

    def one_image(image: Array, key: Array, nudges: Any) -> tuple[Array, dict[str, Array]]:
        jaxpr, found = traced.jaxpr, {}
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, image[None], key], strict=True)
        )
        for index, equation in enumerate(jaxpr.eqns):
            inputs = [v.val if isinstance(v, Literal) else values[v] for v in equation.invars]
            primitive = equation.primitive
            with equation.ctx.manager:
                results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            results = list(results) if primitive.multiple_results else [results]
            if (node := str(index)) in nudges:
                if nudges[node] is not None:
                    results[0] += nudges[node].reshape(results[0].shape)
                found[node] = results[0]
            values.update(zip(equation.outvars, results, strict=True))
        return values[jaxpr.outvars[0]][0], found

    key = jax.random.key(0) if key is None else typed_key(key)
    keys = key.ravel() if key.shape else jax.random.split(key, len(batch))
    return jax.vmap(one_image)(batch, keys, dict(nudges))


def is_nnx_module(candidate: object) -> bool:
    """Whoever has made one has imported Flax, so it need not be imported to ask."""
    return "flax.nnx" in sys.modules and isinstance(candidate, sys.modules["flax.nnx"].Module)


@cache
def _named(kind: Any, name: str) -> type:
    """A subclass that marks its result as a layer."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = kind.__call__(self, *args, **kwargs)
        is_array = isinstance(result, jax.Array)
        return checkpoint_name(result, f"{name}:{kind.__name__}") if is_array else result

    return type(kind.__name__, (kind,), {"__call__": call})


@dataclass(frozen=True)
class _NnxFunction:
    definition: Any

    def __call__(self, state: Any, *inputs: Array) -> Array:
        from flax import nnx

        trained, statistics = nnx.split_state(state, nnx.Param, ...)
        module = nnx.merge(self.definition, trained, jax.lax.stop_gradient(statistics), copy=True)
        for path, part in list(nnx.iter_modules(module)):
            if path and callable(part):
                object.__setattr__(part, "__class__", _named(type(part), ".".join(map(str, path))))
        return module(*inputs)


def split_nnx(module: Any) -> tuple[Callable[..., Array], Any]:
    """A function and its weights, from a copy of `module` in eval mode."""
    from flax import nnx

    copy = nnx.clone(module)
    copy.eval()
    definition, state = nnx.split(copy)
    return _NnxFunction(definition), state
