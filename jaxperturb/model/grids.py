"""Where a layer's positions lie on the image, worked out from how the model computes them."""

from collections.abc import Sequence
from math import ceil, floor, prod, sqrt
from typing import NamedTuple

from jaxperturb.model.classifier import Classifier
from jaxperturb.model.graph import INPUT, Layer, Step
from jaxperturb.model.layers import public_shape

# A convolution that leaves less of a side than this has a stride.
_LEAST_WITHOUT_STRIDE = 0.6


class Grid(NamedTuple):
    """Positions in rows. Among tokens, the patches follow `prefix` others that lie nowhere."""

    height: int
    width: int
    prefix: int = 0

    @property
    def patches(self) -> slice:
        return slice(self.prefix, self.prefix + self.height * self.width)


def _as_grid(patches: int, image_size: Sequence[int]) -> Grid | None:
    """A strided layer rounds each side up or down, so this tries the grids around the exact one."""
    exact = sqrt(patches * image_size[0] / image_size[1])
    for height in sorted({max(1, floor(exact)), ceil(exact)}):
        width = patches // height
        skew = abs(height * image_size[1] - width * image_size[0])
        if height * width == patches > 1 and skew < max(image_size):
            return Grid(height, width)
    return None


def _sides(step: Step) -> list[int]:
    return [side for side in step.shape if side != 1]


class Grids:
    """The grids of one model's layers, for images of one shape."""

    def __init__(self, model: Classifier, image_shape: Sequence[int] | None = None) -> None:
        self.layers, self._steps = model.layers(image_shape), model.dataflow(image_shape)
        self._size = tuple(image_shape or model.input_shape or ())[:2]
        self._joined = self._find_joined_tokens()
        self._queried = self._find_queried_steps()

    def _find_joined_tokens(self) -> dict[int, Grid]:
        """Class, register and prompt tokens are joined to the patches: the grid for each count."""
        joined: dict[int, Grid] = {}
        for step in self._steps:
            if not step.parts or len(_sides(step)) != 2:
                continue
            from_image = [at for at, name in enumerate(step.inputs) if name]
            at = max(from_image, key=step.parts.__getitem__)
            grid = joined.get(step.parts[at]) or _as_grid(step.parts[at], self._size)
            if grid and step.parts.count(step.parts[at]) == 1:
                prefix = grid.prefix + sum(step.parts[:at])
                joined.setdefault(sum(step.parts), grid._replace(prefix=prefix))
        return joined

    def _find_queried_steps(self) -> set[str]:
        """The steps that see the image only through attention by queries that do not see it.

        A text tower's tokens, or learned queries, may number as many as a grid. They are none.
        """
        direct, queried = {INPUT}, set[str]()
        for step in self._steps:
            reads_image = not direct.isdisjoint(step.inputs)
            if step.kind == "product" and not direct.issuperset(step.inputs):
                # With fixed queries this is their scores. With those scores, it is their answers.
                if (reads_image and all(step.inputs)) or queried.intersection(step.inputs):
                    queried.add(step.name)
            elif reads_image:
                direct.add(step.name)
            elif queried.intersection(step.inputs):
                queried.add(step.name)
        return queried

    def of(self, layer: Layer) -> Grid | None:
        """For a feature map (h, w, C), or tokens (T, C) that cover the image."""
        shape = public_shape(layer, self._size)
        if len(shape) == 3 and len(layer.shape) == 4:
            return Grid(*shape[:2]) if prod(shape[:2]) > 1 else None
        if len(shape) != 2 or len(layer.order) != 2 or layer.order[0] > layer.order[1]:
            return None
        if layer.node in self._queried:
            return None
        return self._joined.get(shape[0]) or _as_grid(shape[0], self._size)

    def coverage(self, layer: Layer) -> float:
        """The fraction of the image's side that is left at a layer after unpadded convolutions."""
        sides: dict[str | None, int] = {INPUT: min(self._size)}
        left: dict[str | None, float] = {INPUT: 1}
        for step in self._steps:
            source = max(filter(None, step.inputs), key=left.__getitem__, default=INPUT)
            sides[step.name], left[step.name] = min(step.shape[-3:-1], default=1), left[source]
            ratio = sides[step.name] / sides[source]
            if step.kind == "conv" and _LEAST_WITHOUT_STRIDE < ratio < 1:
                left[step.name] *= ratio
        return left[layer.node]

    def _sources(self, name: str | None) -> set[str | None]:
        """The step, and every step that it depends on."""
        found = {name}
        for step in reversed(self._steps):
            if step.name in found:
                found.update(step.inputs)
        return found

    def default_layer(self) -> Layer:
        """The last layer that is a grid, and whose positions still reach the logits."""
        grids = [layer for layer in self.layers if self.of(layer)]
        if not grids:
            raise ValueError("The model has no layer with a grid of positions, as Grad-CAM needs.")
        last = grids[-1]
        shape = public_shape(last, self._size)
        if len(shape) != 2 or shape[0] not in self._joined:
            return last
        # The head reads a class token, which sees the patches last in the final attention.
        before = self._sources(last.node)
        products = [
            s for s in self._steps if s.kind == "product" and all(s.inputs) and s.name in before
        ]
        if not products:
            return last
        feeding = set.intersection(*map(self._sources, products[-1].inputs))
        earlier = [layer for layer in grids if layer.node in feeding]
        return ([layer for layer in earlier if layer.shape == last.shape] or earlier or grids)[-1]
