"""Named layers for models that are JAX code: plain functions, and Flax NNX modules.

A converted model is a graph, which lists its layers. A function has no such list, so it is traced
to a jaxpr (JAX's list of primitive operations), and a layer is the result of one equation in it.
"""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxperturb.checks import typed_key
from jaxperturb.model.graph import INPUT, Layer, Operation
from jaxperturb.types import PyTree

if TYPE_CHECKING:
    from flax import nnx

# Maps a batch and a random key to logits.
ModelFunction = Callable[[Array, Array | None], Array]


def _trace(function: ModelFunction, image_shape: tuple[int, ...]) -> ClosedJaxpr:
    """Trace the function on a batch of one image."""
    # With `jit` off, the equations inside jitted parts appear in the one flat list.
    with jax.disable_jit():
        image = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
        return jax.make_jaxpr(function)(image, jax.random.key(0))


def _shape_of(variable: Var | Literal) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _has_one_float_result(equation: JaxprEqn) -> bool:
    if len(equation.outvars) != 1:
        return False
    result = equation.outvars[0].aval
    return isinstance(result, ShapedArray) and jnp.issubdtype(result.dtype, jnp.floating)


def function_layers(function: ModelFunction, image_shape: tuple[int, ...]) -> tuple[Layer, ...]:
    """The function's layers, in running order.

    A value that is marked with `checkpoint_name` has that name. Every other feature map is named
    "#" and the index of its equation.
    """
    jaxpr = _trace(function, image_shape).jaxpr
    from_image = {jaxpr.invars[0]}
    call_counts = Counter[str]()
    layers = []
    for index, equation in enumerate(jaxpr.eqns):
        variables = [v for v in equation.invars if not isinstance(v, Literal)]
        if from_image.isdisjoint(variables):
            continue
        from_image.update(equation.outvars)
        if not _has_one_float_result(equation):
            continue
        shape = _shape_of(equation.outvars[0])
        is_marked = equation.primitive.name == "name"
        is_feature_map = len(shape) == 4 and shape[0] == 1
        if is_marked:
            mark, _, kind = equation.params["name"].partition(":")
            name = f"{mark}@{call_counts[mark]}" if call_counts[mark] else mark
            call_counts[mark] += 1
        elif is_feature_map:
            name = f"#{index}"
            kind = equation.primitive.name
        else:
            continue
        order = tuple(axis for axis, size in enumerate(shape) if size != 1)
        layers.append(Layer(name, kind, str(index), shape, order))
    return tuple(layers)


def _step_kind(equation: JaxprEqn, inputs: tuple[str | None, ...]) -> str:
    """The `Step.kind` of an equation."""
    if equation.primitive.name == "conv_general_dilated":
        return "conv"
    if equation.primitive.name == "dot_general":
        # A linear layer is a matrix product too, but its matrix is the same for all images.
        is_linear_layer = inputs[-1] is None and len(_shape_of(equation.invars[-1])) <= 3
        return "" if is_linear_layer else "product"
    return ""


def function_dataflow(
    function: ModelFunction, image_shape: tuple[int, ...]
) -> tuple[Operation, ...]:
    """The operations that depend on the image, as `Graph.dataflow` lists them for a graph."""
    jaxpr = _trace(function, image_shape).jaxpr
    step_names = {jaxpr.invars[0]: INPUT}
    steps = []
    for index, equation in enumerate(jaxpr.eqns):
        inputs = tuple(
            None if isinstance(v, Literal) else step_names.get(v) for v in equation.invars
        )
        if not any(inputs) or not equation.outvars:
            continue
        step_names |= dict.fromkeys(equation.outvars, str(index))
        parts: tuple[int, ...] = ()
        if equation.primitive.name == "concatenate":
            parts = tuple(_shape_of(v)[equation.params["dimension"]] for v in equation.invars)
        shape = _shape_of(equation.outvars[0])
        steps.append(Operation(str(index), inputs, shape, _step_kind(equation, inputs), parts))
    return tuple(steps)


def _run_equation(equation: JaxprEqn, values: Mapping[Var, Array]) -> list[Array]:
    inputs = [v.val if isinstance(v, Literal) else values[v] for v in equation.invars]
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def probe_function(
    function: ModelFunction,
    batch: Array,
    key: Array | None,
    perturbations: Mapping[str, Array | None],
) -> tuple[Array, dict[str, Array]]:
    """Return the logits, and the values of chosen layers, as `Graph.probe` does for a graph.

    `perturbations` maps each chosen `Layer.node` to an array that is added to its value, or to
    None. The equations for one image are run one by one, under `vmap`.
    """
    traced = _trace(function, batch.shape[1:])
    jaxpr = traced.jaxpr

    def one_image(
        image: Array, key: Array, perturbations: dict[str, Array | None]
    ) -> tuple[Array, dict[str, Array]]:
        values = dict(zip(jaxpr.constvars, traced.consts, strict=True))
        values.update(zip(jaxpr.invars, [image[None], key], strict=True))
        activations = {}
        for index, equation in enumerate(jaxpr.eqns):
            results = _run_equation(equation, values)
            node = str(index)
            perturbation = perturbations.get(node)
            if perturbation is not None:
                results[0] += perturbation.reshape(results[0].shape)
            if node in perturbations:
                activations[node] = results[0]
            values.update(zip(equation.outvars, results, strict=True))
        return values[jaxpr.outvars[0]][0], activations

    key = jax.random.key(0) if key is None else typed_key(key)
    keys = key.ravel() if key.shape else jax.random.split(key, len(batch))
    return jax.vmap(one_image)(batch, keys, dict(perturbations))


def is_nnx_module(candidate: object) -> bool:
    """Check for a Flax NNX module without importing Flax: whoever made one has imported it."""
    return "flax.nnx" in sys.modules and isinstance(candidate, sys.modules["flax.nnx"].Module)


@cache
def _marking_subclass(module_class: type, name: str) -> type:
    """A subclass of an NNX module that marks its result as the layer `name`."""

    def call(self: object, *args: object, **kwargs: object) -> object:
        result = module_class.__call__(self, *args, **kwargs)
        if not isinstance(result, jax.Array):
            return result
        return checkpoint_name(result, f"{name}:{module_class.__name__}")

    return type(module_class.__name__, (module_class,), {"__call__": call})


@dataclass(frozen=True)
class _NnxFunction:
    """An NNX module as a pure function of its state, with each submodule's result a layer."""

    definition: "nnx.GraphDef"

    def __call__(self, state: PyTree, *inputs: Array) -> Array:
        from flax import nnx

        trained, statistics = nnx.split_state(state, nnx.Param, ...)
        module = nnx.merge(self.definition, trained, jax.lax.stop_gradient(statistics), copy=True)
        for path, submodule in list(nnx.iter_modules(module)):
            if path and callable(submodule):
                subclass = _marking_subclass(type(submodule), ".".join(map(str, path)))
                object.__setattr__(submodule, "__class__", subclass)
        return module(*inputs)


def split_nnx(module: object) -> tuple[Callable[..., Array], PyTree]:
    """Split a copy of an NNX module, in eval mode, into a pure function and its weights."""
    from flax import nnx

    assert isinstance(module, nnx.Module)
    copy = nnx.clone(module)
    copy.eval()
    definition, state = nnx.split(copy)
    return _NnxFunction(definition), state
