"""The Classifier: pixels in, logits out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.checks import (
    as_pixels,
    check_ids,
    check_image_shape,
    check_images,
    check_key,
    is_traced,
    typed_key,
)
from jaxperturb.model.functions import (
    function_dataflow,
    function_layers,
    is_nnx_module,
    probe_function,
    split_nnx,
)
from jaxperturb.model.graph import Graph, Layer, Step
from jaxperturb.model.graph.freeze import freeze
from jaxperturb.model.heads import Binary, Head, TaskName, make_head
from jaxperturb.model.layers import find_layer, from_stored, to_stored
from jaxperturb.model.preprocessing import Fit, Preprocessing
from jaxperturb.ops.noise import sample_keys
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.runtime.compilation import programs_for
from jaxperturb.runtime.devices import Capacity, Footprint, capacity, device_of

# Fewer passes through a network than this are a quick look, which should not wait for the longer
# compilation of the fastest kernels.
LONG_JOB = 8


class _FrozenForm(NamedTuple):
    model: "Classifier"
    source: list[Any]
    job: dict[str, bool]


@dataclass(frozen=True)
class _Static:
    """All of a Classifier but its weights."""

    function: Callable[..., Array]
    input_shape: tuple[int, ...] | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    stochastic: bool
    class_names: tuple[str, ...] | None = None
    preprocessing: Preprocessing = Preprocessing()
    searches_in_bfloat16: bool = False
    head: Head | None = None


def per_channel(name: str, values: Any, input_shape: Sequence[int] | None) -> tuple[float, ...]:
    numbers = tuple(float(value) for value in np.ravel(values))
    if input_shape and len(numbers) not in (1, input_shape[2]):
        raise ValueError(
            f"{name} has {len(numbers)} values, but (H, W, C) = {tuple(input_shape)} has "
            f"{input_shape[2]} channels."
        )
    if not np.isfinite(numbers).all() or (name == "std" and min(numbers) <= 0):
        raise ValueError(f"{name} cannot be {numbers}.")
    return numbers


def _check_outputs(outputs: Any, count: int) -> Array:
    if getattr(outputs, "ndim", None) != 2 or len(outputs) != count:
        raise ValueError(
            f"The model must return (N, classes) logits, but for {count} images it returns "
            f"{jax.tree.map(jnp.shape, outputs)}."
        )
    return outputs


def _head_for(given: Head | None, outputs: int) -> Head:
    if isinstance(given, Binary) and outputs != 1:
        raise ValueError(f'task="binary" is for one output, and the model has {outputs}.')
    is_softmax = given is None or given.task == "softmax"
    return Binary() if is_softmax and outputs == 1 else given or Head()


@jax.tree_util.register_pytree_node_class
class Classifier:
    """A pytree that maps (N, H, W, C) pixels in [0, 1] to (N, classes) logits.

    Args:
        function: `function(weights, x)` on a batch of normalised images, or `function(x)` if there
            are no `weights`. Images must not affect each other. Or a Flax NNX module, which is
            copied, and run as in eval mode.
        weights: Any pytree of arrays.
        input_shape: (H, W, C) of one image, if the function takes only one.
        mean, std: `function` gets (pixels - mean) / std, with one value or one for each channel.
        class_names: One name for each class.
        preprocessing: How `load_images` fits photographs to `input_shape`.
        stochastic: Whether `function` takes a random key as its last argument.
        task: What the outputs mean: "softmax" classes, one "binary" logit, "multilabel" logits or
            a "regression". By default one output is binary, and several are softmax classes.
        tolerance: For a regression, how far from its label an output still counts as right.
            Attacks need it.
    """

    def __init__(
        self,
        function: Callable[..., Array],
        weights: Any = None,
        *,
        input_shape: Sequence[int] | None = None,
        mean: ArrayLike | Sequence[float] = 0.0,
        std: ArrayLike | Sequence[float] = 1.0,
        class_names: Sequence[str] | None = None,
        preprocessing: Preprocessing | None = None,
        stochastic: bool = False,
        task: TaskName | None = None,
        tolerance: float | None = None,
    ) -> None:
        if hasattr(function, "state_dict"):
            raise TypeError("Convert a PyTorch module with torch_bridge.convert.")
        if is_nnx_module(function):
            function, weights = split_nnx(function)
        self.weights = weights
        self._frozen_forms: list[_FrozenForm] = []
        self._static = _Static(
            function,
            None if input_shape is None else tuple(input_shape),
            per_channel("mean", mean, input_shape),
            per_channel("std", std, input_shape),
            stochastic,
            None if class_names is None else tuple(map(str, class_names)),
            preprocessing or Preprocessing(),
            head=make_head(task, tolerance),
        )
        self._check_head()

    def _check_head(self) -> None:
        if not self.input_shape:
            return
        if self._static.head:
            self.head()
        if len(self.class_names or ()) == 1 and self.head().task == "binary":
            (name,) = self.class_names or ()
            self._static = replace(self._static, class_names=(f"not {name}", name))
        if self.class_names and len(self.class_names) != self.class_count():
            raise ValueError(
                f"There are {len(self.class_names)} class names for {self.class_count()} classes."
            )

    def tree_flatten(self) -> tuple[tuple[Any], _Static]:
        return (self.weights,), self._static

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Sequence[Any]) -> "Classifier":
        model = cls.__new__(cls)
        model.weights, model._static, model._frozen_forms = children[0], static, []
        return model

    @property
    def function(self) -> Callable[..., Array]:
        return self._static.function

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        return self._static.input_shape

    @property
    def mean(self) -> tuple[float, ...]:
        return self._static.mean

    @property
    def std(self) -> tuple[float, ...]:
        return self._static.std

    @property
    def stochastic(self) -> bool:
        return self._static.stochastic

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self._static.class_names

    @property
    def preprocessing(self) -> Preprocessing:
        return self._static.preprocessing

    @property
    def searches_in_bfloat16(self) -> bool:
        return self._static.searches_in_bfloat16

    def with_bfloat16(self) -> "Classifier":
        """The same model, whose masks, attacks and patches are searched for in bfloat16.

        Logits, successes and scores still come from float32, and an image that withstands an
        attack is attacked again in float32. It is meant for GPUs, and is slower on a CPU.
        """
        if not isinstance(self.function, Graph) and not hasattr(self.function, "freeze"):
            raise ValueError(
                "bfloat16 is for converted models. A JAX function chooses its own types."
            )
        return self.tree_unflatten(replace(self._static, searches_in_bfloat16=True), [self.weights])

    def with_task(self, task: TaskName, tolerance: float | None = None) -> "Classifier":
        """The same model, with another meaning for its outputs.

        Args:
            task, tolerance: As in `Classifier`.

        Returns:
            A Classifier that shares the weights.

        Example:
            >>> import jaxperturb as jp
            >>> model = jp.Classifier(lambda x: x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> model.with_task("multilabel").head().task
            'multilabel'
        """
        static = replace(self._static, head=make_head(task, tolerance))
        model = self.tree_unflatten(static, [self.weights])
        model._check_head()
        return model

    def with_fit(self, fit: Fit | None, pixel_range: Any = None) -> "Classifier":
        """The same model, for which files are read in another way. See `Preprocessing`."""
        how = self.preprocessing.with_fit(fit)
        how = how if pixel_range is None else replace(how, pixel_range=pixel_range)
        model = self.tree_unflatten(replace(self._static, preprocessing=how), [self.weights])
        model._frozen_forms = self._frozen_forms
        return model

    def __repr__(self) -> str:
        return f"Classifier({self.function!r}, input_shape={self.input_shape})"

    def _image_shape(self, given: Sequence[int] | None) -> tuple[int, ...]:
        if (shape := given or self.input_shape) is None:
            raise ValueError("Give the Classifier an input_shape.")
        return tuple(shape)

    def _output_count(self, image_shape: Sequence[int] | None) -> int:
        if isinstance(self.function, Graph):
            return self.function.shapes[self.function.output][0]
        image = jax.ShapeDtypeStruct(self._image_shape(image_shape), jnp.float32)
        return jax.eval_shape(Classifier._outputs, self, image, jax.random.key(0)).shape[1]

    def class_count(self, image_shape: Sequence[int] | None = None) -> int:
        """How many logits an image gets. Only a model without `input_shape` needs one here."""
        return 2 if isinstance(self.head(image_shape), Binary) else self._output_count(image_shape)

    def head(self, image_shape: Sequence[int] | None = None) -> Head:
        """What the outputs mean. Only a model without `input_shape` needs one here."""
        return _head_for(self._static.head, self._output_count(image_shape))

    def check_labels(self, name: str, labels: Any, shape: Sequence[int]) -> np.ndarray:
        """A label for each image of an (N, H, W, C) batch, in the form that the head takes."""
        outputs, head = self.class_count(shape[1:]), self.head(shape[1:])
        return head.check_labels(name, labels, shape[0], outputs, self.class_names)

    def _outputs(self, x: ArrayLike, key: Array | None) -> Array:
        batch = self.normalized(x)
        return _check_outputs(self._call_function(batch, key), len(batch))

    def _as_logits(self, outputs: Array) -> Array:
        return _head_for(self._static.head, outputs.shape[1]).logits(outputs)

    def layers(self, image_shape: Sequence[int] | None = None) -> tuple[Layer, ...]:
        """The named layers, in running order. Only a model without `input_shape` needs one here."""
        if isinstance(self.function, Graph):
            return self.function.layers
        return function_layers(self._call_function, self._image_shape(image_shape))

    def dataflow(self, image_shape: Sequence[int] | None = None) -> tuple[Step, ...]:
        """The operations that depend on the image, from which a layer's grid is worked out."""
        if isinstance(self.function, Graph):
            return self.function.dataflow(self.weights)
        return function_dataflow(self._call_function, self._image_shape(image_shape))

    def apply(self, x: ArrayLike, key: Array | None = None) -> Array:
        """The logits of (..., H, W, C) pixels: pure, for use under `jit`, `vmap` and `grad`.

        A stochastic model needs `key`: one for the batch, or one for each image.
        """
        return self._as_logits(self._outputs(x, key)).reshape(*np.shape(x)[:-3], -1)

    def activations(
        self, x: ArrayLike, names: str | Sequence[str], key: Array | None = None
    ) -> Any:
        """Named layers' outputs on (N, H, W, C) pixels: an array for one name, a dict for several.

        Feature maps are channels-last, and other shapes are the model's own. Pure, like `apply`.
        """
        if isinstance(names, str):
            return self.activations(x, [names], key)[names]
        return self.probe(x, dict.fromkeys(names), key)[1]

    def probe(
        self, x: ArrayLike, nudges: Mapping[str, Array | None], key: Array | None = None
    ) -> tuple[Array, dict[str, Array]]:
        """The logits, and the activations named in `nudges`, each after its nudge is added.

        The gradient with respect to a nudge of zeros is the gradient at that layer, and needs a
        backward pass only through what follows it.
        """
        batch = self.normalized(x)
        size, known = batch.shape[1:3], self.layers(batch.shape[1:])
        layers = {name: find_layer(name, known) for name in nudges}
        stored: dict[str, Any] = {layer.node: None for layer in layers.values()}
        for name, layer in layers.items():
            if (nudge := nudges[name]) is not None:
                # A module and its last child share a node, perhaps under different shapes.
                own, earlier = to_stored(nudge, layer, size), stored[layer.node]
                stored[layer.node] = own if earlier is None else own + earlier.reshape(own.shape)
        if isinstance(self.function, Graph):
            logits, values = self.function.probe(self.weights, batch, stored)
        else:
            logits, values = probe_function(self._call_function, batch, key, stored)
        found = {
            name: from_stored(values[layer.node], layer, size) for name, layer in layers.items()
        }
        return self._as_logits(_check_outputs(logits, len(batch))), found

    def normalized(self, x: ArrayLike) -> Array:
        """(..., H, W, C) pixels as the batch that `function` gets."""
        x = as_pixels(x)
        check_image_shape(x.shape, self.input_shape)
        batch = x.reshape(-1, *x.shape[-3:])
        if (self.mean, self.std) == ((0,), (1,)):
            return batch
        mean, std = (jnp.array(v, batch.dtype).reshape(1, 1, 1, -1) for v in (self.mean, self.std))
        return (batch - mean) / std

    def blank(self, image: Array) -> Array:
        """An image of that shape in the model's mean colour, which `function` gets as zeros."""
        return jnp.broadcast_to(jnp.array(self.mean, image.dtype).clip(0, 1), image.shape)

    def _call_function(self, batch: Array, key: Array | None) -> Array:
        function = self.function if self.weights is None else partial(self.function, self.weights)
        if not self.stochastic:
            return function(batch)
        if key is None:
            raise ValueError("The model is stochastic, so it needs a key.")
        if not (key := typed_key(key)).shape:
            return function(batch, key)
        return jax.vmap(lambda x, k: function(x[None], k)[0])(batch, key.ravel())

    def __call__(self, images: ArrayLike, *, key: Array | int = 0, ids: Any = None) -> Array:
        """The logits of any number of images: checked, in chunks, and on the fast form.

        Under `jit`, `vmap` or `grad` this is `apply`. `key` and `ids` matter to stochastic models.
        """
        key = check_key(key)
        if is_traced(self, images, key):
            return self.apply(images, key)
        pixels = check_images(images, self.input_shape)
        shared = self.frozen(long_job=len(pixels) >= LONG_JOB), key
        rows = pixels, check_ids(ids, len(pixels))
        return jax.device_put(
            map_chunks(predict_chunk, shared, rows, self.capacity(pixels.shape[1:]))
        )

    def frozen(
        self,
        *,
        long_job: bool = True,
        alone: bool = False,
        bfloat16: bool = False,
        layers: Sequence[str] = (),
    ) -> "Classifier":
        """The fast form, which drivers use by themselves. Its weights must be concrete.

        It has the same logits and input gradients, but no weight gradients or forward mode.

        Args:
            long_job: Take kernels that are faster but compile more slowly.
            alone: Take the kernels for one image at a time.
            bfloat16: Round the operands of convolutions and products to it.
            layers: Names that must remain, even if that keeps a BatchNorm from being folded.
        """
        leaves = jax.tree.leaves(self.weights)
        job = {"long_job": long_job, "alone": alone, "bfloat16": bfloat16}
        if is_traced(leaves):
            raise TypeError("Call frozen() outside jit, vmap and grad, and pass its result in.")
        self._programs = programs_for(self.function)  # they are freed with the last such model
        if hasattr(self.function, "freeze"):  # it runs other Classifiers, which are its weights
            return self._derived(self.function, self.function.freeze(self.weights, **job))
        if not isinstance(self.function, Graph):
            return self._derived(self.function, jax.device_put(self.weights, device_of(leaves)))
        for known in self._frozen_forms:
            same_weights = list(map(id, known.source)) == list(map(id, leaves))
            has_layers = {layer.name for layer in known.model.layers()}.issuperset(layers)
            if same_weights and has_layers and known.job == job:
                return known.model
        with jax.ensure_compile_time_eval():
            parts = freeze(self.function, self.weights, device_of(leaves), layers=layers, **job)
        form = self._derived(*parts)
        # A form can be several times the model's size, so only the latest few are kept.
        self._frozen_forms[:] = [*self._frozen_forms[-2:], _FrozenForm(form, leaves, job)]
        return form

    def _derived(self, function: Callable[..., Array], weights: Any) -> "Classifier":
        # Without labels, fine-tuned copies of one network share their compiled programs.
        static = replace(
            self._static, function=function, class_names=None, preprocessing=Preprocessing()
        )
        return Classifier.tree_unflatten(static, [weights])

    def capacity(self, image_shape: Sequence[int], copies: int = 0) -> Capacity:
        """How the model's device is best filled with images of this shape.

        `copies` is how many more arrays of that shape the caller holds for each of them.
        """
        if hasattr(self.function, "capacity"):
            return self.function.capacity(self.weights, image_shape, copies)
        leaves, structure = jax.tree.flatten(self)
        if isinstance(self.function, Graph):
            activations = 4 * self.function.value_count(self.weights)
        else:
            specs = tuple(jax.ShapeDtypeStruct(np.shape(w), jax.typeof(w).dtype) for w in leaves)
            activations = _traced_activations(structure, specs, tuple(image_shape))
        footprint = Footprint(
            sum(4 * np.size(leaf) for leaf in leaves), activations, 4 * copies * prod(image_shape)
        )
        return capacity(device_of(leaves), footprint)


@lru_cache(maxsize=64)
def _traced_activations(structure: Any, specs: tuple, image_shape: tuple[int, ...]) -> int:
    """The bytes that one more image adds to what the backward pass keeps, and as much again."""

    def kept(count: int) -> int:
        residuals = jax.eval_shape(
            lambda model, x: jax.vjp(lambda x: model.apply(x, jax.random.key(0)), x)[1],
            structure.unflatten(specs),
            jax.ShapeDtypeStruct((count, *image_shape), jnp.float32),
        )
        return sum(4 * leaf.size for leaf in jax.tree.leaves(residuals))

    return 2 * (kept(2) - kept(1) + 4 * prod(image_shape))


@jax.jit
def predict_chunk(shared: tuple[Classifier, Array], chunk: tuple[Array, Array]) -> Array:
    (model, key), (images, ids) = shared, chunk
    return model.apply(images, sample_keys(key, ids))
