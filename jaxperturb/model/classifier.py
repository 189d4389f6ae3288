"""The Classifier: pixels in, logits out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.checks import (
    as_pixels,
    check_choice,
    check_ids,
    check_image_shape,
    check_key,
    is_traced,
    typed_key,
    without_tensors,
)
from jaxperturb.model.classes import check_classes
from jaxperturb.model.defender import Defended, Defender, defended_outputs
from jaxperturb.model.footprint import footprint_of
from jaxperturb.model.frozen import FrozenForms, Workload
from jaxperturb.model.functions import (
    function_dataflow,
    function_layers,
    is_nnx_module,
    probe_function,
    split_nnx,
)
from jaxperturb.model.graph import Graph, Layer, Operation
from jaxperturb.model.heads import Binary, Head, TaskName, make_head
from jaxperturb.model.inputs import compact_pixels_for, refuse_torch_module
from jaxperturb.model.layers import find_layer, from_stored, to_stored
from jaxperturb.model.origin import Origin
from jaxperturb.model.precision import PRECISIONS, Precision, resolve_precision
from jaxperturb.model.prediction import predict
from jaxperturb.model.preprocessing import Fit, Preprocessing
from jaxperturb.runtime.compilation import programs_for
from jaxperturb.runtime.devices import Capacity, capacity, device_of
from jaxperturb.runtime.transfers import as_jax
from jaxperturb.types import Ids, Images, Key, Labels, PyTree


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
    precision: Precision | None = None
    head: Head | None = None
    # No compiled program depends on it, so it does not keep equal models from sharing one.
    origin: Origin | None = field(default=None, compare=False, repr=False)


def per_channel(name: str, values: object, input_shape: Sequence[int] | None) -> tuple[float, ...]:
    """Check a mean or a standard deviation, which has one value or one for each channel."""
    numbers = tuple(float(value) for value in np.ravel(without_tensors(values)))
    if input_shape and len(numbers) not in (1, input_shape[2]):
        raise ValueError(
            f"{name} has {len(numbers)} values, but (H, W, C) = {tuple(input_shape)} has "
            f"{input_shape[2]} channels."
        )
    if not np.isfinite(numbers).all() or (name == "std" and min(numbers) <= 0):
        raise ValueError(f"{name} cannot be {numbers}.")
    return numbers


def _check_outputs(outputs: Array, count: int) -> Array:
    if getattr(outputs, "ndim", None) != 2 or len(outputs) != count:
        raise ValueError(
            f"The model must return (N, classes) logits, but for {count} images it returns "
            f"{jax.tree.map(jnp.shape, outputs)}."
        )
    return outputs


def _head_for(given: Head | None, outputs: int) -> Head:
    """The head of a model with this many outputs. A softmax over one output is read as binary."""
    if isinstance(given, Binary) and outputs != 1:
        raise ValueError(f'task="binary" is for one output, and the model has {outputs}.')
    is_softmax = given is None or given.task == "softmax"
    if is_softmax and outputs == 1:
        return Binary()
    return given or Head()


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

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> def network(weights, x):
        ...     return x.mean((1, 2)) @ weights
        >>> model = jp.Classifier(network, np.eye(3), input_shape=(8, 8, 3), mean=0.5, std=0.25)
        >>> model(np.ones((1, 8, 8, 3))).tolist()
        [[2.0, 2.0, 2.0]]
    """

    def __init__(
        self,
        function: Callable[..., Array],
        weights: PyTree = None,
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
        refuse_torch_module(function)
        if is_nnx_module(function):
            function, weights = split_nnx(function)
        self.weights = weights
        self._frozen_forms = FrozenForms()
        self._static = _Static(
            function,
            None if input_shape is None else tuple(input_shape),
            per_channel("mean", mean, input_shape),
            per_channel("std", std, input_shape),
            stochastic or (isinstance(function, Graph) and function.is_random),
            None if class_names is None else tuple(map(str, class_names)),
            preprocessing or Preprocessing(),
            head=make_head(task, tolerance),
        )
        self._check_head()

    def _check_head(self) -> None:
        if not self.input_shape:
            return
        if self._static.head:
            self.head()  # raises if it does not fit the number of outputs
        if len(self.class_names or ()) == 1 and self.head().task == "binary":
            (name,) = self.class_names or ()
            self._static = replace(self._static, class_names=(f"not {name}", name))
        if self.class_names and len(self.class_names) != self.class_count():
            raise ValueError(
                f"There are {len(self.class_names)} class names for {self.class_count()} classes."
            )

    def tree_flatten(self) -> tuple[tuple[PyTree], _Static]:
        return (self.weights,), self._static

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Sequence[PyTree]) -> Classifier:
        model = cls.__new__(cls)
        (model.weights,) = children
        model._static = static
        model._frozen_forms = FrozenForms()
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
    def precision(self) -> Precision | None:
        """The precision that `with_precision` has chosen, if any."""
        return self._static.precision

    @property
    def search_precision(self) -> Precision:
        """The precision in which masks, attacks and patches are searched for on this device."""
        return resolve_precision(self.precision, device_of(self.weights))

    @property
    def origin(self) -> Origin | None:
        """The link to the PyTorch module or the training that the model came from, if any."""
        return self._static.origin

    def with_origin(self, origin: Origin) -> Classifier:
        """The same model, with that link."""
        return self._sharing_forms(replace(self._static, origin=origin))

    @property
    def defender(self) -> Defender | None:
        """The defence that this model lies behind, if it has one."""
        return self.weights.defender if isinstance(self.weights, Defended) else None

    def behind(self, defender: Defender) -> Classifier:
        """The same model behind a defence. Calling the `Defender` on the model does this."""
        static = replace(
            self._static,
            function=defended_outputs,
            mean=(0.0,),
            std=(1.0,),
            stochastic=self.stochastic or defender.is_random,
        )
        return self.tree_unflatten(static, [Defended(defender, self)])

    def with_precision(self, precision: Precision) -> Classifier:
        """The same model, whose masks, attacks and patches are searched for in this precision.

        Verdicts, probabilities and scores always come from full float32.

        Args:
            precision: "float32", "tf32" or "bfloat16". A GPU's default is "tf32", in which
                convolutions and matrix products keep 10 bits of their operands. A CPU has no TF32,
                and is slower in bfloat16. That needs a converted model.

        Returns:
            A Classifier that shares the weights.

        Example:
            >>> import jaxperturb as jp
            >>> model = jp.Classifier(lambda x: x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> model.with_precision("float32").search_precision
            'float32'
        """
        check_choice("precision", precision, PRECISIONS)
        if precision == "bfloat16" and not (isinstance(self.function, Graph) or self.defender):
            raise ValueError(
                "bfloat16 is for converted models. A JAX function chooses its own types."
            )
        return self._sharing_forms(replace(self._static, precision=precision))

    def with_bfloat16(self) -> Classifier:
        """Short for `with_precision("bfloat16")`."""
        return self.with_precision("bfloat16")

    def _sharing_forms(self, static: _Static) -> Classifier:
        model = self.tree_unflatten(static, [self.weights])
        model._frozen_forms = self._frozen_forms
        return model

    def with_task(self, task: TaskName, tolerance: float | None = None) -> Classifier:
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

    def with_fit(
        self, fit: Fit | None, pixel_range: tuple[float, float] | None = None
    ) -> Classifier:
        """The same model, for which files are read in another way. See `Preprocessing`."""
        preprocessing = self.preprocessing.with_fit(fit)
        if pixel_range is not None:
            preprocessing = replace(preprocessing, pixel_range=pixel_range)
        return self._sharing_forms(replace(self._static, preprocessing=preprocessing))

    def __repr__(self) -> str:
        if self.defender is not None:
            return f"{self.weights.model!r} behind {type(self.defender).__name__}"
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
        """Say what the outputs mean.

        Args:
            image_shape: The (H, W, C) of an image. Only a model without `input_shape` needs it.

        Returns:
            The head, whose methods read probabilities, predictions and log-odds from logits.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> model.head().predict(np.array([[0.0, 2.0, 1.0]])).tolist()
            [1]
        """
        return _head_for(self._static.head, self._output_count(image_shape))

    def check_labels(self, name: str, labels: Labels, shape: Sequence[int]) -> np.ndarray:
        """A label for each image of an (N, H, W, C) batch, in the form that the head takes."""
        outputs, head = self.class_count(shape[1:]), self.head(shape[1:])
        return head.check_labels(name, labels, shape[0], outputs, self.class_names)

    def check_targets(self, name: str, targets: Labels, shape: Sequence[int]) -> np.ndarray:
        """An output's index for each image of an (N, H, W, C) batch, from indices or names."""
        outputs = self.class_count(shape[1:])
        return check_classes(name, without_tensors(targets), shape[0], outputs, self.class_names)

    def _outputs(self, x: ArrayLike, key: Array | None) -> Array:
        batch = self.normalized(x)
        return _check_outputs(self._call_function(batch, key), len(batch))

    def _as_logits(self, outputs: Array) -> Array:
        return _head_for(self._static.head, outputs.shape[1]).logits(outputs)

    def layers(self, image_shape: Sequence[int] | None = None) -> tuple[Layer, ...]:
        """List the named layers, in running order.

        Args:
            image_shape: The (H, W, C) of an image. Only a model without `input_shape` needs it.

        Returns:
            A record of each layer, with its `name` and `shape`.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> from jax.ad_checkpoint import checkpoint_name
            >>> def network(x):
            ...     return checkpoint_name(x[:, ::2, ::2], "pooled").mean((1, 2))
            >>> model = jp.Classifier(network, input_shape=(8, 8, 3))
            >>> model.layers()[-1].name
            'pooled'
        """
        if isinstance(self.function, Graph):
            return self.function.layers
        return function_layers(self._as_under_jit()._call_function, self._image_shape(image_shape))

    def _as_under_jit(self) -> Classifier:
        """Python's numbers as arrays. They would trace to fewer equations, and renumber layers."""
        return jax.tree.map(lambda w: jnp.asarray(w) if isinstance(w, int | float) else w, self)

    def dataflow(self, image_shape: Sequence[int] | None = None) -> tuple[Operation, ...]:
        """The operations that depend on the image, from which a layer's grid is worked out."""
        if isinstance(self.function, Graph):
            return self.function.dataflow(self.weights)
        return function_dataflow(
            self._as_under_jit()._call_function, self._image_shape(image_shape)
        )

    def apply(self, x: ArrayLike, key: Array | None = None) -> Array:
        """Compute logits as a pure function, for use under `jit`, `vmap` and `grad`.

        Args:
            x: (..., H, W, C) pixels in [0, 1], with any leading axes.
            key: Only a stochastic model needs it: one key for the batch, or one for each image.

        Returns:
            (..., classes) logits.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> model.apply(np.ones((8, 8, 3))).tolist()
            [8.0, 8.0, 8.0]
        """
        return self._as_logits(self._outputs(x, key)).reshape(*np.shape(x)[:-3], -1)

    @overload
    def activations(self, x: ArrayLike, names: str, key: Array | None = None) -> Array: ...

    @overload
    def activations(
        self, x: ArrayLike, names: list[str] | tuple[str, ...], key: Array | None = None
    ) -> dict[str, Array]: ...

    def activations(
        self, x: ArrayLike, names: str | Sequence[str], key: Array | None = None
    ) -> Array | dict[str, Array]:
        """Compute the outputs of named layers. It is pure, like `apply`.

        Args:
            x: (N, H, W, C) pixels in [0, 1].
            names: One name from `layers`, or a list of them.
            key: The noise of a stochastic model.

        Returns:
            An array for one name, or a dict for a list. Feature maps are channels-last, and other
            shapes are the model's own.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> from jax.ad_checkpoint import checkpoint_name
            >>> def network(x):
            ...     return checkpoint_name(x[:, ::2, ::2], "pooled").mean((1, 2))
            >>> model = jp.Classifier(network, input_shape=(8, 8, 3))
            >>> model.activations(np.ones((2, 8, 8, 3)), "pooled").shape
            (2, 4, 4, 3)
        """
        if isinstance(names, str):
            return self.activations(x, [names], key)[names]
        return self.probe(x, dict.fromkeys(names), key)[1]

    def probe(
        self, x: ArrayLike, perturbations: Mapping[str, Array | None], key: Array | None = None
    ) -> tuple[Array, dict[str, Array]]:
        """Run the model with a perturbation added to the output of each named layer.

        The gradient with respect to a perturbation of zeros is the gradient at that layer. It
        needs a backward pass only through what follows the layer.

        Args:
            x: (N, H, W, C) pixels in [0, 1].
            perturbations: For each layer's name, an array of its activations' shape, or None.
            key: The noise of a stochastic model.

        Returns:
            The (N, classes) logits, and each layer's activations after its perturbation.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> from jax.ad_checkpoint import checkpoint_name
            >>> def network(x):
            ...     return checkpoint_name(x[:, ::2, ::2], "pooled").mean((1, 2))
            >>> model = jp.Classifier(network, input_shape=(8, 8, 3))
            >>> logits, _ = model.probe(np.ones((1, 8, 8, 3)), {"pooled": np.ones((1, 4, 4, 3))})
            >>> logits.tolist()
            [[2.0, 2.0, 2.0]]
        """
        batch = self.normalized(x)
        size, all_layers = batch.shape[1:3], self.layers(batch.shape[1:])
        layers = {name: find_layer(name, all_layers) for name in perturbations}
        stored: dict = {layer.node: None for layer in layers.values()}
        for name, perturbation in perturbations.items():
            if perturbation is None:
                continue
            node, added = layers[name].node, to_stored(perturbation, layers[name], size)
            # A module and its last child share a node, perhaps under different shapes.
            if stored[node] is not None:
                added += stored[node].reshape(added.shape)
            stored[node] = added
        if isinstance(self.function, Graph):
            logits, values = self.function.probe(
                self.weights, batch, stored, self._key_if_needed(key)
            )
        else:
            logits, values = probe_function(self._as_under_jit()._call_function, batch, key, stored)
        activations = {
            name: from_stored(values[layer.node], layer, size) for name, layer in layers.items()
        }
        return self._as_logits(_check_outputs(logits, len(batch))), activations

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
        if self.defender is not None:
            return self.weights.model.blank(image)
        return jnp.broadcast_to(jnp.array(self.mean, image.dtype).clip(0, 1), image.shape)

    def _key_if_needed(self, key: Array | None) -> Array | None:
        if not self.stochastic:
            return None
        if key is None:
            raise ValueError("The model is stochastic, so it needs a key.")
        return typed_key(key)

    def _call_function(self, batch: Array, key: Array | None) -> Array:
        function = self.function if self.weights is None else partial(self.function, self.weights)
        key = self._key_if_needed(key)
        if key is None:
            return function(batch)
        takes_image_keys = self.defender.takes_image_keys if self.defender else False
        if not key.shape or takes_image_keys or isinstance(self.function, Graph):
            return function(batch, key)
        return jax.vmap(lambda x, k: function(x[None], k)[0])(batch, key.ravel())

    def __call__(self, images: Images, *, key: Key = 0, ids: Ids | None = None) -> Array:
        """Compute the logits of any number of images, in chunks and in full float32.

        Under `jit`, `vmap` or `grad` this is `apply`.

        Args:
            images: (N, H, W, C) floats in [0, 1] or uint8.
            key: A seed or a JAX key, for the noise of a stochastic model.
            ids: (N,) numbers that select each image's noise. By default the images' positions.

        Returns:
            (N, classes) logits.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> model(np.zeros((5, 8, 8, 3), np.uint8)).shape
            (5, 3)
        """
        key = check_key(key)
        if is_traced(self, images, key):
            return self.apply(as_pixels(images), key)
        pixels = compact_pixels_for(self, images)
        return as_jax(predict(self, pixels, key, check_ids(ids, len(pixels)), large_chunks=True))

    def frozen(
        self,
        *,
        long_job: bool = True,
        single_image: bool = False,
        bfloat16: bool = False,
        layers: Sequence[str] = (),
    ) -> Classifier:
        """Derive the fast form of the model, to pass into your own `jit`.

        The built-in methods do this by themselves. The weights must not be traced.

        Args:
            long_job: Take kernels that are faster but compile more slowly.
            single_image: Take the kernels for one image at a time.
            bfloat16: Keep activations, and the weights of convolutions and products, in bfloat16.
            layers: Names that must remain, even if that keeps a BatchNorm from being folded.

        Returns:
            A Classifier with the same logits and input gradients. It has no weight gradients and
            no forward mode.

        Example:
            >>> import numpy as np, jaxperturb as jp
            >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
            >>> model.frozen().apply(np.ones((8, 8, 3))).tolist()
            [8.0, 8.0, 8.0]
        """
        if is_traced(self.weights):
            raise TypeError("Call frozen() outside jit, vmap and grad, and pass its result in.")
        # Holding this keeps the compiled programs until the architecture's last model is freed.
        self._programs = programs_for(self.function)
        function, workload = self.function, Workload(long_job, single_image, bfloat16)
        if self.defender is not None:
            weights = Defended(*self.defender.freeze(self.weights.model, workload))
        elif isinstance(function, Graph):
            function, weights = self._frozen_forms.of(function, self.weights, workload, layers)
        else:
            weights = jax.device_put(self.weights, device_of(self.weights))
        # Without class names, fine-tuned copies of one network share their compiled programs.
        static = replace(
            self._static,
            function=function,
            class_names=None,
            preprocessing=Preprocessing(),
            origin=None,
        )
        return Classifier.tree_unflatten(static, [weights])

    def for_search(self, *, long_job: bool, single_image: bool = False) -> Classifier:
        """The frozen form that the loops search on, with the `search_precision` settled."""
        precision = self.search_precision
        form = self.frozen(
            long_job=long_job, single_image=single_image, bfloat16=precision == "bfloat16"
        )
        return form._sharing_forms(replace(form._static, precision=precision))

    def capacity(self, image_shape: Sequence[int], copies: int = 0) -> Capacity:
        """Say how the model's device is best filled with images of this shape.

        `copies` is how many more arrays of that shape the caller holds for each image.
        """
        if self.defender is not None:
            return self.defender.capacity(self.weights.model, image_shape, copies)
        return capacity(device_of(self.weights), footprint_of(self, image_shape, copies))
