"""Grad-CAM (Selvaraju, Cogswell, Das, Vedantam, Parikh and Batra, ICCV 2017)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.checks import (
    as_pixels,
    check_choice,
    check_ids,
    check_images,
    check_key,
    check_logits,
    is_traced,
)
from jaxperturb.engine.presets import Presets
from jaxperturb.explain.explanation import Empty, Explanation, explanation_of, make_explanation
from jaxperturb.model.classes import check_classes
from jaxperturb.model.classifier import LONG_JOB, Classifier
from jaxperturb.model.grids import Grids
from jaxperturb.model.layers import find_layer, public_shape
from jaxperturb.ops.filters import gaussian_blur, min_max_scale, resize
from jaxperturb.ops.noise import sample_keys
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.chunks import map_chunks
from jaxperturb.types import Progress

PREDICTED = -1
# A layer that covers less of the image's side would have its map stretched out of place.
_LEAST_COVERAGE = 0.8
# Max-pooling leaves a gradient on one cell in four. A blur of this σ, in cells, closes the gaps.
_CELL_BLUR = 0.7


def presets(size: Sequence[int]) -> Presets:
    return {"default": {"layer": None}, "published": {"layer": None}}


def cam_layer(model: Classifier, name: str | None, image_shape: Sequence[int]) -> str:
    """The name of the layer that was asked for, or of the default one."""
    if name is not None:
        return find_layer(str(name), model.layers(image_shape)).name
    return Grids(model, image_shape).default_layer().name


def class_evidence(
    model: Classifier,
    name: str,
    images: Array,
    keys: Array | None,
    targets: Any = PREDICTED,
    *,
    by_position: bool = False,
) -> tuple[Array, Array, Array]:
    """(N, h, w) of Σ_k w_k·A_k at a layer, before any ReLU; the targets; and the logits.

    w is the gradient's mean over positions, or `by_position` its positive part at each.
    """
    size = images.shape[1], images.shape[2]
    grids, head = Grids(model, images.shape[1:]), model.head(images.shape[1:])
    layer = find_layer(name, grids.layers)
    grid, shape = grids.of(layer), public_shape(layer, size)
    if grid is None:
        raise ValueError(f"Layer {name!r} has shape {shape}, which is no grid of positions.")

    def run(nudge: Array) -> tuple[Array, Array]:
        logits, found = model.probe(images, {name: nudge}, keys)
        return logits, found[name]

    zeros = jnp.zeros((len(images), *shape), images.dtype)
    logits, pull_back, activations = jax.vjp(run, zeros, has_aux=True)
    targets = jnp.where(targets == PREDICTED, head.top(logits), targets)
    (gradients,) = pull_back(jax.vmap(jax.grad(head.evidence))(logits, targets))
    activations, gradients = (
        a.reshape(len(images), -1, shape[-1])[:, grid.patches] for a in (activations, gradients)
    )
    weights = jax.nn.relu(gradients) if by_position else gradients.mean(1, keepdims=True)
    evidence = (activations * weights).sum(2)
    return evidence.reshape(-1, grid.height, grid.width), targets, logits


@pytree
class GradCam:
    layer: str = static(default="")
    by_position: bool = static(default=False)

    @classmethod
    def for_model(
        cls, model: Classifier, shape: Sequence[int], layer: str | None, preset: str | None
    ) -> "GradCam":
        check_choice("preset", preset or "default", presets(shape))
        if layer is not None or preset == "published":
            return cls(cam_layer(model, layer, shape))
        grids = Grids(model, shape)
        if grids.coverage(last := grids.default_layer()) >= _LEAST_COVERAGE:
            return cls(last.name)
        maps = [own for own in grids.layers if grids.of(own)]
        covering = [own for own in maps if grids.coverage(own) >= _LEAST_COVERAGE]
        return cls((covering or maps[:1])[-1].name, by_position=True)

    def __call__(
        self, model: Classifier, images: Array, targets: Array, keys: Array
    ) -> tuple[dict[str, Array], Array, Array]:
        """The maps, the targets and the logits of a batch."""

        def one_image(image: Array, evidence: Array) -> dict[str, Array]:
            blur = _CELL_BLUR if self.by_position else 0
            mask = min_max_scale(gaussian_blur(jax.nn.relu(evidence), blur))
            saliency = min_max_scale(resize(mask, (image.shape[0], image.shape[1])))
            return {
                "mask": mask,
                "saliency": saliency,
                "perturbed": saliency[..., None] * image,
                "empty": jnp.where(mask.max() == 0, Empty.NO_EVIDENCE, Empty.NO),
            }

        evidence, targets, logits = class_evidence(
            model, self.layer, images, keys, targets, by_position=self.by_position
        )
        return jax.vmap(one_image)(images, evidence), targets, logits


@jax.jit
def _explain_chunk(shared: tuple[GradCam, Classifier, Array], chunk: tuple[Array, ...]) -> Any:
    (method, model, key), (images, targets, ids) = shared, chunk
    return method(model, images, targets, sample_keys(key, ids))


def grad_cam(
    model: Classifier,
    images: Any,
    targets: Any = None,
    *,
    layer: str | None = None,
    preset: str | None = None,
    key: Array | int = 0,
    ids: Any = None,
    progress: Progress | None = None,
) -> Explanation:
    """ReLU(Σ_k w_k·A_k) of a layer's activations A, with w_k the spatial mean of ∂logit/∂A_k.

    The mask is that map at the layer's resolution, and the saliency its bilinear upsampling. Both
    are scaled to [0, 1], and a flat map becomes zeros. Unlike the other drivers, this one also
    runs under `jit`, `vmap` and `grad`, where it checks only shapes.

    Args:
        layer: A name from `model.layers()`. By default the last feature map, or in a transformer
            with a class token the norm before the last attention.
        preset: "published" always takes that layer. "default" does not where unpadded convolutions
            have cut away over a fifth of the image's side, as in LeNet. It takes the last layer
            that covers the image, with LayerCAM's weights (Jiang et al., 2021).
        key, ids: The noise of a stochastic model, as in `optimize`.
        progress: Called with the images done and to do.
    """
    key = check_key(key)
    traced = is_traced(model, images, targets, key)
    pixels = as_pixels(images) if traced else check_images(images, model.input_shape)
    count, shape = len(pixels), pixels.shape[1:]
    method, head = GradCam.for_model(model, shape, layer, preset), model.head(shape)
    ids = ids if is_traced(ids) else check_ids(ids, count)
    if targets is None:
        targets = np.full(count, PREDICTED, np.int32)
    elif not is_traced(targets):
        targets = check_classes(
            "targets", targets, count, model.class_count(shape), model.class_names
        )

    if traced:
        maps, targets, logits = _explain_chunk(
            (method, model, key), (pixels, jnp.broadcast_to(targets, count), ids)
        )
        return explanation_of(maps, targets, logits, {}, head)
    frozen = model.frozen(long_job=count >= LONG_JOB, layers=[method.layer])
    maps, targets, logits = map_chunks(
        _explain_chunk,
        (method, frozen, key),
        (pixels, targets, ids),
        model.capacity(shape),
        progress,
    )
    return make_explanation(maps, targets, check_logits(logits, head), {}, head)
