"""Where a layer's positions lie on the image, which Grad-CAM needs to know.

For a feature map that is plain from its shape. A transformer's tokens are a flat list that may hold
extra tokens beside the patches, so their grid is worked out from the model's operations
(`Classifier.dataflow`), and never from the names of its layers.
"""

from collections.abc import Sequence
from math import ceil, floor, prod, sqrt
from typing import NamedTuple

from jaxperturb.model.classifier import Classifier
from jaxperturb.model.graph import INPUT, Layer, Operation
from jaxperturb.model.layers import public_shape

# A convolution whose output side is at most this fraction of its input side is taken to have a
# stride. Above it, the output is smaller because the border is not padded.
_STRIDED_RATIO = 0.6


class Grid(NamedTuple):
    """A layer's positions on the image, row by row.

    Attributes:
        height: The number of rows.
        width: The number of columns.
        prefix: How many tokens come before the patches, such as a class token.
    """

    height: int
    width: int
    prefix: int = 0

    @property
    def patches(self) -> slice:
        """Selects the image's patches from all tokens."""
        return slice(self.prefix, self.prefix + self.height * self.width)


def _as_grid(patch_count: int, image_size: Sequence[int]) -> Grid | None:
    """The grid of that many patches which has about the image's aspect ratio, if there is one."""
    if patch_count <= 1:
        return None
    # A strided layer may round each side up or down, so both roundings are tried.
    exact_height = sqrt(patch_count * image_size[0] / image_size[1])
    for height in sorted({max(1, floor(exact_height)), ceil(exact_height)}):
        width = patch_count // height
        aspect_error = abs(height * image_size[1] - width * image_size[0])
        if height * width == patch_count and aspect_error < max(image_size):
            return Grid(height, width)
    return None


def _is_token_concatenation(step: Operation) -> bool:
    long_axes = [size for size in step.shape if size != 1]
    return bool(step.parts) and len(long_axes) == 2


def _is_attention_product(step: Operation) -> bool:
    """Whether the step is a matrix product whose factors both depend on the image."""
    return step.kind == "product" and all(step.inputs)


class Grids:
    """The grids of one model's layers, for images of one shape."""

    def __init__(self, model: Classifier, image_shape: Sequence[int] | None = None) -> None:
        self.layers = model.layers(image_shape)
        self._steps = model.dataflow(image_shape)
        self._image_size = tuple(image_shape or model.input_shape or ())[:2]
        self._grids_by_token_count = self._find_extra_tokens()
        self._query_steps = self._find_query_steps()

    def _find_extra_tokens(self) -> dict[int, Grid]:
        """Find where class, register or prompt tokens are concatenated to the patches.

        Returns the grid for each total number of tokens that results.
        """
        grids: dict[int, Grid] = {}
        for step in filter(_is_token_concatenation, self._steps):
            # The patches are in the longest part that depends on the image.
            from_image = [index for index, name in enumerate(step.inputs) if name]
            patch_part = max(from_image, key=lambda index: step.parts[index])
            length = step.parts[patch_part]
            grid = grids.get(length) or _as_grid(length, self._image_size)
            if grid and step.parts.count(length) == 1:
                prefix = grid.prefix + sum(step.parts[:patch_part])
                grids.setdefault(sum(step.parts), grid._replace(prefix=prefix))
        return grids

    def _find_query_steps(self) -> set[str]:
        """Find the steps that see the image only through cross-attention from fixed queries.

        Learned queries, or a text tower's tokens, may happen to number as many as a grid. They
        have no place on the image.
        """
        image_steps = {INPUT}
        query_steps: set[str] = set()
        for step in self._steps:
            reads_image = not image_steps.isdisjoint(step.inputs)
            reads_queries = not query_steps.isdisjoint(step.inputs)
            is_cross_attention = step.kind == "product" and not image_steps.issuperset(step.inputs)
            if is_cross_attention:
                # The scores of fixed queries join neither set. Their product with the image's
                # values, where both factors depend on the image, is the first query step.
                if reads_queries or (reads_image and all(step.inputs)):
                    query_steps.add(step.name)
            elif reads_image:
                image_steps.add(step.name)
            elif reads_queries:
                query_steps.add(step.name)
        return query_steps

    def of(self, layer: Layer) -> Grid | None:
        """The grid of a feature map (h, w, C) or of image tokens (T, C). Other layers have None."""
        shape = public_shape(layer, self._image_size)
        is_feature_map = len(shape) == 3 and len(layer.shape) == 4
        if is_feature_map:
            return Grid(*shape[:2]) if prod(shape[:2]) > 1 else None
        is_tokens = len(shape) == 2 and len(layer.order) == 2 and layer.order[0] < layer.order[1]
        if not is_tokens or layer.node in self._query_steps:
            return None
        return self._grids_by_token_count.get(shape[0]) or _as_grid(shape[0], self._image_size)

    def coverage(self, layer: Layer) -> float:
        """The fraction of the image's side that is left at a layer after unpadded convolutions."""
        sides = {INPUT: min(self._image_size)}
        fractions = {INPUT: 1.0}
        for step in self._steps:
            inputs = [name for name in step.inputs if name]
            widest_input = max(inputs, key=lambda name: fractions[name], default=INPUT)
            sides[step.name] = min(step.shape[-3:-1], default=1)
            fractions[step.name] = fractions[widest_input]
            ratio = sides[step.name] / sides[widest_input]
            if step.kind == "conv" and _STRIDED_RATIO < ratio < 1:
                fractions[step.name] *= ratio
        return fractions[layer.node]

    def _ancestors(self, name: str | None) -> set[str | None]:
        """The step with this name, and every step that it depends on."""
        ancestors = {name}
        for step in reversed(self._steps):
            if step.name in ancestors:
                ancestors.update(step.inputs)
        return ancestors

    @property
    def has_any(self) -> bool:
        """Whether any layer is a grid of positions, as Grad-CAM needs."""
        return any(self.of(layer) for layer in self.layers)

    def default_layer(self) -> Layer:
        """The last layer that is a grid, and whose positions still affect the logits."""
        candidates = [layer for layer in self.layers if self.of(layer)]
        if not candidates:
            raise ValueError("The model has no layer with a grid of positions, as Grad-CAM needs.")
        last = candidates[-1]
        shape = public_shape(last, self._image_size)
        has_extra_tokens = len(shape) == 2 and shape[0] in self._grids_by_token_count
        if not has_extra_tokens:
            return last

        # The head reads a class token, so the patches have no gradient after the last attention.
        ancestors = self._ancestors(last.node)
        attention = [s for s in self._steps if _is_attention_product(s) and s.name in ancestors]
        if not attention:
            return last
        before_attention = set.intersection(*map(self._ancestors, attention[-1].inputs))
        earlier = [layer for layer in candidates if layer.node in before_attention]
        if not earlier:
            return last
        same_shape = [layer for layer in earlier if layer.shape == last.shape]
        return same_shape[-1] if same_shape else earlier[-1]
