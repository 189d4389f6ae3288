"""Grad-CAM (Selvaraju, Cogswell, Das, Vedantam, Parikh and Batra, ICCV 2017), and its variants:
Grad-CAM++ (Chattopadhay et al., WACV 2018), HiResCAM (Draelos and Carin, 2020) and LayerCAM (Jiang
et al., 2021).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.checks import as_pixels, check_ids, check_key, is_traced
from jaxperturb.engine.declaration import declare
from jaxperturb.explain.explanation import Drawn, Empty, Explanation, draw_scaled, make_explanation
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.frozen import LONG_JOB
from jaxperturb.model.grids import Grids
from jaxperturb.model.inputs import compact_pixels_for
from jaxperturb.model.layers import find_layer, public_shape
from jaxperturb.ops.backend import full_float32
from jaxperturb.ops.filters import gaussian_blur
from jaxperturb.ops.noise import sample_keys
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.types import Classes, Ids, Images, Key, Progress, PyTree

CamVariant: TypeAlias = Literal["grad-cam", "grad-cam++", "hires-cam", "layer-cam"]
# As a target, this stands for the predicted class.
PREDICTED = -1
# A layer that covers less of the image's side would have its map stretched out of place.
_LEAST_COVERAGE = 0.8
# Max-pooling leaves a gradient on one cell in four. A blur of this σ, in cells, closes the gaps.
_CELL_BLUR = 0.7


def cam_layer(model: Classifier, name: str | None, image_shape: Sequence[int]) -> str:
    """The name of the layer that was asked for, or of the default one."""
    if name is not None:
        return find_layer(str(name), model.layers(image_shape)).name
    return Grids(model, image_shape).default_layer().name


def _weights(variant: CamVariant, activations: Array, gradients: Array) -> Array:
    """The weights of (N, positions, channels) activations, for each position or for all."""
    if variant == "hires-cam":
        return gradients
    if variant == "layer-cam":
        return jax.nn.relu(gradients)
    if variant == "grad-cam":
        return gradients.mean(1, keepdims=True)
    squares = jnp.square(gradients)
    shares = squares / (2 * squares + gradients**3 * activations.sum(1, keepdims=True) + 1e-6)
    return jnp.where(gradients > 0, shares * gradients, 0).sum(1, keepdims=True)


def class_evidence(
    model: Classifier,
    name: str,
    images: Array,
    keys: Array | None,
    targets: ArrayLike = PREDICTED,
    *,
    variant: CamVariant = "grad-cam",
) -> tuple[Array, Array, Array]:
    """Return a layer's (N, h, w) map Σ_k w_k·A_k before any ReLU, the targets and the logits."""
    size = images.shape[1], images.shape[2]
    grids, head = Grids(model, images.shape[1:]), model.head(images.shape[1:])
    layer = find_layer(name, grids.layers)
    grid, shape = grids.of(layer), public_shape(layer, size)
    if grid is None:
        raise ValueError(f"Layer {name!r} has shape {shape}, which is no grid of positions.")

    def run(perturbation: Array) -> tuple[Array, Array]:
        logits, activations = model.probe(images, {name: perturbation}, keys)
        return logits, activations[name]

    zeros = jnp.zeros((len(images), *shape), images.dtype)
    logits, pull_back, activations = jax.vjp(run, zeros, has_aux=True)
    targets = jnp.where(targets == PREDICTED, head.top(logits), targets)
    (gradients,) = pull_back(jax.vmap(jax.grad(head.evidence))(logits, targets))
    activations, gradients = (
        a.reshape(len(images), -1, shape[-1])[:, grid.patches] for a in (activations, gradients)
    )
    evidence = (activations * _weights(variant, activations, gradients)).sum(2)
    return evidence.reshape(-1, grid.height, grid.width), targets, logits


@pytree
class GradCam:
    """The layer to read, how to weight it, and whether it is an early one whose map is blurred."""

    layer: str = static(default="")
    variant: CamVariant = static(default="grad-cam")
    is_early: bool = static(default=False)

    @classmethod
    def for_model(
        cls,
        model: Classifier,
        shape: Sequence[int],
        layer: str | None,
        preset: str | None,
        variant: CamVariant | None = None,
    ) -> GradCam:
        if layer is not None or preset == "published":
            return cls(cam_layer(model, layer, shape), variant or "grad-cam")
        grids = Grids(model, shape)
        last = grids.default_layer()
        if grids.coverage(last) >= _LEAST_COVERAGE:
            return cls(last.name, variant or "grad-cam")
        maps = [candidate for candidate in grids.layers if grids.of(candidate)]
        covering = [candidate for candidate in maps if grids.coverage(candidate) >= _LEAST_COVERAGE]
        chosen = covering[-1] if covering else maps[0]
        return cls(chosen.name, variant or "layer-cam", is_early=True)

    def __call__(
        self, model: Classifier, images: Array, targets: Array, keys: Array
    ) -> tuple[Drawn, Array, Array]:
        """Return the maps, the targets and the logits of a batch."""

        def draw(image: Array, evidence: Array) -> Drawn:
            heat_map = gaussian_blur(jax.nn.relu(evidence), _CELL_BLUR if self.is_early else 0)
            return draw_scaled(image, heat_map, Empty.NO_EVIDENCE)

        evidence, targets, logits = class_evidence(
            model, self.layer, images, keys, targets, variant=self.variant
        )
        return jax.vmap(draw)(images, evidence), targets, logits


@jax.jit
def _explain_chunk(
    shared: tuple[GradCam, Classifier, Array], chunk: tuple[Array, Array, Array]
) -> tuple[Drawn, Array, Array]:
    (method, model, key), (images, targets, ids) = shared, chunk
    with full_float32():
        return method(model, images, targets, sample_keys(key, ids))


@declare(
    presets={"default": {}, "published": {}},
    variants={name: {"variant": name} for name in get_args(CamVariant)[1:]},
    is_quick=True,
)
def grad_cam(
    model: Classifier,
    images: Images,
    targets: Classes | None = None,
    *,
    layer: str | None = None,
    preset: str | None = None,
    variant: CamVariant | None = None,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
) -> Explanation:
    """Show where a layer's activations speak for the class, by Grad-CAM (Selvaraju et al., 2017).

    The map is ReLU(Σ_k w_k·A_k) of the activations A, where w_k is the spatial mean of
    ∂logit/∂A_k. This function also runs under `jit`, `vmap` and `grad`, where it checks only
    shapes.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        targets: Class indices or names, one or one for each image. By default the predictions.
        layer: A module's name, such as layer4. By default the last feature map, or in a
            transformer with a class token the norm before the last attention.
        preset: "default" or "published". They differ where unpadded convolutions cut away over a
            fifth of the image's side, as in LeNet. There "default" takes the last layer that
            covers the image, with LayerCAM's weights (Jiang et al., 2021).
        variant: The weights of "grad-cam", "grad-cam++", "hires-cam" or "layer-cam". By default
            Grad-CAM's, unless `preset` says otherwise.
        key: A seed or a JAX key, for the noise of a stochastic model.
        ids: (N,) numbers that select each image's noise. By default the images' positions.
        progress: Called with the images that are done, and the images in all.

    Returns:
        The map at the layer's resolution as `mask`, and its bilinear upsampling as `saliency`.
        Both are scaled to [0, 1], and a flat map becomes zeros.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> from jax.ad_checkpoint import checkpoint_name
        >>> def network(x):
        ...     return checkpoint_name(x[:, ::2, ::2], "features").mean((1, 2))
        >>> model = jp.Classifier(network, input_shape=(8, 8, 3))
        >>> result = jp.grad_cam(model, np.ones((2, 8, 8, 3)), layer="features")
        >>> result.mask.shape, result.saliency.shape
        ((2, 4, 4), (2, 8, 8))
    """
    key = check_key(key)
    traced = is_traced(model, images, targets, key)
    pixels = as_pixels(images) if traced else compact_pixels_for(model, images)
    count, shape = len(pixels), pixels.shape[1:]
    method = GradCam.for_model(model, shape, layer, preset, variant)
    image_ids = ids if is_traced(ids) else check_ids(ids, count)
    indices: PyTree = targets
    if targets is None:
        indices = np.full(count, PREDICTED, np.int32)
    elif not is_traced(targets):
        indices = model.check_targets("targets", targets, pixels.shape)

    if traced:
        rows = pixels, jnp.broadcast_to(indices, count), image_ids
        return make_explanation(model, pixels, *_explain_chunk((method, model, key), rows))
    frozen = model
    if model.defender is None:  # behind a defence, layers are numbered and freezing renumbers them
        frozen = model.frozen(long_job=count >= LONG_JOB, layers=[method.layer])
    drawn, indices, logits = map_chunks(
        _explain_chunk,
        (method, frozen, key),
        (pixels, indices, image_ids),
        model.capacity(shape),
        progress,
    )
    return make_explanation(model, pixels, drawn, indices, model.head(shape).check_logits(logits))
