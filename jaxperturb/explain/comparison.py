"""Several explanation methods on the same images, scored in the same way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import jax
import numpy as np

from jaxperturb import registry
from jaxperturb.checks import check_choice, check_count, check_ids, check_key
from jaxperturb.engine.declaration import Declaration, declaration_of
from jaxperturb.engine.result import Result, origin
from jaxperturb.engine.task import make_tasks
from jaxperturb.explain import controls
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.maps import Maps, check_maps
from jaxperturb.explain.score_tables import LIKENESS, interval_of, markdown, score_rows
from jaxperturb.explain.scores import (
    MAX_CURVE_STEPS,
    SCORES,
    Boxes,
    Scores,
    padded_boxes,
    score_maps,
)
from jaxperturb.intervals import Interval, mean_interval
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import pixels_for
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.chunks import part_of
from jaxperturb.types import AnyArray, Classes, Ids, Images, Key, Progress, PyTree

Explainer: TypeAlias = str | Callable[..., Explanation]
BASELINES = "random", "centre"
# How many images get the check against random weights, which explains each once more.
CHECKED_IMAGES = 16


@pytree
class Comparison(Result):
    """What `compare_methods` found. `print` gives its tables, and `plot` a figure.

    Attributes:
        names: The methods in their order, and then the baselines "random" and "centre".
        explanations: By name, each method's `Explanation`.
        scores: By name, each method's `Scores`.
        random_weights: By name, the (N,) rank correlations of the maps with those for random
            weights. A method that ignores the model has 1. NaN marks what was not checked.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((6, 8, 8, 3), np.float32)
        >>> found = jp.compare_methods(model, images, {"red": images[..., 0]}, targets=0, steps=4)
        >>> found.names, found.difference("red", "centre")["insertion"].low > 0
        (('red', 'random', 'centre'), True)
    """

    explanations: dict[str, Explanation]
    scores: dict[str, Scores]
    random_weights: dict[str, AnyArray]
    names: tuple[str, ...] = static(default=())

    def values(self) -> dict[str, dict[str, np.ndarray]]:
        """By method and then by score, each image's value. NaN stands for none."""
        return {
            name: {score: np.asarray(getattr(self.scores[name], score)) for score in SCORES}
            | {LIKENESS: np.asarray(self.random_weights[name])}
            for name in self.names
        }

    def difference(self, first: str, second: str) -> dict[str, Interval]:
        """Compare two methods image by image, which gives narrower intervals than their means have.

        Args:
            first, second: Two of the `names`.

        Returns:
            For each score, `first` minus `second` as its `value`, and the 95% interval from `low`
            to `high`. That is a median for conciseness, and otherwise a mean.
        """
        check_choice("first", first, self.names)
        check_choice("second", second, self.names)
        values = self.values()
        return {s: interval_of(s, values[first][s] - values[second][s]) for s in values[first]}

    def table(self, scores: Sequence[str] | None = None, minus: str | None = None) -> str:
        """Make a Markdown table of means with 95% intervals, and medians for conciseness.

        Args:
            scores: The columns. By default all that have values.
            minus: A method's name, to get each other one's paired difference from it.

        Returns:
            The table as text.
        """
        scores = [scores] if isinstance(scores, str) else scores
        for score in scores or ():
            check_choice("scores", score, [*SCORES, LIKENESS])
        if minus is not None:
            check_choice("minus", minus, self.names)
        return markdown(score_rows(self.values(), scores, minus))

    def __str__(self) -> str:
        return f"{self.table()}\n\n{self.table(minus=self.names[0])}"

    def _row_shape(self) -> tuple[int, ...]:
        return self.random_weights[self.names[0]].shape

    def _summary(self) -> str:
        means = (f"{n} {mean_interval(self.scores[n].insertion).value:.3f}" for n in self.names)
        return f"mean insertion {', '.join(means)}"


def method_name(method: Explainer) -> str:
    """A name for a table: the text itself, or a function's name with the settings bound to it."""
    if isinstance(method, str):
        return method
    declared = declaration_of(method)
    settings = (f"{name}={value}" for name, value in declared.bound.items() if np.ndim(value) == 0)
    return " ".join([declared.name.rpartition(":")[2], *settings])


def find_explainer(method: Explainer) -> Declaration:
    """Look up a method that is given by its name, or as a function."""
    if isinstance(method, str):
        return declaration_of(registry.load_method(method, registry.EXPLAINERS))
    return declaration_of(method)


def unique_names(names: Sequence[str]) -> Sequence[str]:
    if not names:
        raise ValueError("There are no methods to compare.")
    for name in names:
        if [*names, *BASELINES].count(name) > 1:
            raise ValueError(f"Two methods or baselines are called {name!r}.")
    return names


def _by_name(methods: Sequence[Explainer] | Mapping[str, Explainer | Explanation | Maps]) -> dict:
    if isinstance(methods, Mapping):
        names, given = list(map(str, methods)), list(methods.values())
    else:
        listed = [methods] if isinstance(methods, str) or callable(methods) else list(methods)
        if not all(isinstance(method, str) or callable(method) for method in listed):
            raise TypeError('Maps need a name. Give the methods as a dict, as in {"mine": maps}.')
        names, given = list(map(method_name, listed)), list(listed)
    return dict(zip(unique_names(names), given, strict=True))


def compare_methods(
    model: Classifier,
    images: Images,
    methods: Sequence[Explainer] | Mapping[str, Explainer | Explanation | Maps],
    targets: Classes | None = None,
    *,
    boxes: Sequence[Boxes] | None = None,
    steps: int = 32,
    tolerance: float | None = None,
    random_weights: int = CHECKED_IMAGES,
    key: Key = 0,
    ids: Ids | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Explain the same images by several methods, and score them beside two baselines.

    The baselines are a random map and a bump in the centre, which know nothing of the model.

    Args:
        model: The classifier.
        images: (N, H, W, C) floats in [0, 1] or uint8.
        methods: A list of names such as "grad-cam", or of functions, yours too. Bind settings with
            `functools.partial`. Or a dict from your own names to those, or to finished maps: an
            `Explanation`, or arrays as `score_maps` takes them.
        targets: Class indices or names, one or one for each image. By default the predictions.
        boxes, steps, tolerance: As in `score_maps`.
        random_weights: How many of the first images are also explained for a copy of the model
            whose weights are shuffled. Finished maps cannot be checked in this way, nor can a JAX
            function that holds its weights itself.
        key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
        ids: (N,) whole numbers below 2**32. By default the images' positions.
        progress: Called with the methods that are done, and the methods in all.

    Returns:
        Every map and score, with tables of their intervals and paired differences, and a figure.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
        >>> found = jp.compare_methods(model, images, ["occlusion", jp.smooth_grad], steps=4)
        >>> found.table(["insertion", "road"]).splitlines()[0].replace("|", "").split()
        ['method', 'insertion', 'road']
        >>> found.plot().savefig("methods.pdf")
    """
    pixels, key = pixels_for(model, images), check_key(key)
    count, size, ids = len(pixels), pixels.shape[1:3], check_ids(ids, len(pixels))
    checked = min(count, check_count("random_weights", random_weights, 0, 2**31))
    # Everything is checked before the first method runs, which may take long.
    check_count("steps", steps, 1, MAX_CURVE_STEPS)
    padded_boxes(boxes, count)
    classes = np.asarray(make_tasks(model, pixels, targets, key, ids).target)
    from_maps = partial(Explanation.from_maps, model, pixels, targets=classes, key=key, ids=ids)
    sources = {n: _source(n, given, pixels, classes) for n, given in _by_name(methods).items()}
    sources["random"] = controls.random_maps(size, key, ids)
    sources["centre"] = controls.centre_maps(size, count)
    random_model = controls.with_random_weights(model, key) if checked else None

    def explain(
        method: Declaration, subject: Classifier, end: int, report: Progress
    ) -> Explanation:
        settings = method.for_rows(method.bound, count, np.arange(end))
        options = {"key": key, "ids": ids[:end], "progress": report}
        returned = method.call(subject, pixels[:end], classes[:end], **settings | options)
        return method.check_result(returned, Explanation, end)

    explanations, scores, likeness = {}, {}, dict[str, PyTree]()
    for number, (name, source) in enumerate(sources.items()):
        explaining, checking, scoring = (
            part_of(progress, number + part / 3, 1 / 3, len(sources)) for part in range(3)
        )
        likeness[name] = np.full(count, np.nan, np.float32)
        if isinstance(source, Declaration):
            found = explain(source, model, count, explaining)
            if random_model is not None:
                others = explain(source, random_model, checked, checking).saliency
                likeness[name][:checked] = [*map(controls.rank_correlation, found.saliency, others)]
        else:
            found = source if isinstance(source, Explanation) else from_maps(source)
        explanations[name] = jax.device_get(found)
        scores[name] = jax.device_get(
            score_maps(
                model,
                pixels,
                found,
                classes,
                boxes=boxes,
                steps=steps,
                tolerance=tolerance,
                key=key,
                ids=ids,
                progress=scoring,
            )
        )
    return Comparison(explanations, scores, likeness, tuple(sources), **origin(model, pixels))


def _source(
    name: str, given: Explainer | Explanation | Maps, pixels: np.ndarray, classes: np.ndarray
) -> Declaration | Explanation | np.ndarray:
    """Check one of the methods, and return it as a function to call or as finished maps."""
    if isinstance(given, str) or callable(given):
        method = find_explainer(given)
        method.refuse_unknown(method.bound)
        method.resolve(pixels.shape[1:], {})
        return method
    if not isinstance(given, Explanation):
        return check_maps(given, pixels.shape)
    if given.saliency.shape != pixels.shape[:3] or (np.asarray(given.targets) != classes).any():
        raise ValueError(f"{name} explains other images or classes. Pass its targets as `targets`.")
    return given
