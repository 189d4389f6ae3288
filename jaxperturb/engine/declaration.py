"""What the commands, the sweeps and the reports know about a method, built-in or a user's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, wraps
from textwrap import indent
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np

from jaxperturb import registry
from jaxperturb.checks import as_floats, check_choice, check_per_image, to_numpy
from jaxperturb.engine.result import Result
from jaxperturb.engine.search import SearchMethod
from jaxperturb.engine.settings import CALL_OPTIONS, Setting, Settings, settings_of, signature_of
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.inputs import check_model, compact_pixels_for
from jaxperturb.types import Labels

# For each preset's name, the settings in which it differs from the signature's defaults.
Presets: TypeAlias = Mapping[str, Settings]
DEFAULT_PRESET = "default"
# The sides of the images that a docstring's table of presets is made for.
_SHOWN_SIDE, _SHOWN_SMALL_SIDE = 224, 32
_ATTRIBUTE = "declaration"

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
AResult = TypeVar("AResult", bound=Result)


@dataclass(frozen=True)
class Declaration:
    """A method's function, and what was declared of it. `declare` documents the other fields.

    Attributes:
        function: `function(model, images, targets, *, key, ids, progress, **settings)`.
        bound: Settings that a `functools.partial` or a variant has fixed.
        is_declared: Whether `declare` made this, and not only the function's signature.
    """

    function: Callable[..., Any]
    presets: Presets | Callable[[Sequence[int]], Presets] | None = None
    variants: Mapping[str, Settings] = field(default_factory=dict)
    search: type[SearchMethod] | None = None
    is_quick: bool = False
    always_targeted: bool = False
    bound: Settings = field(default_factory=dict)
    is_declared: bool = False

    @property
    def name(self) -> str:
        """The name in the registry, or else "package.module:name"."""
        return registry.name_of(self.function)

    @property
    def is_built_in(self) -> bool:
        return self.name in registry.all_methods()

    @cached_property
    def settings(self) -> dict[str, Setting]:
        return settings_of(self.function)

    @cached_property
    def _signature(self) -> inspect.Signature:
        return signature_of(self.function)

    @property
    def result_type(self) -> type | None:
        """The class that the function is annotated to return, if it is."""
        annotation = self._signature.return_annotation
        is_class = isinstance(annotation, type) and annotation is not inspect.Signature.empty
        return annotation if is_class else None

    @property
    def takes_targets(self) -> bool:
        """Whether the function has a third positional argument. A defence has none."""
        kinds = [parameter.kind for parameter in self._signature.parameters.values()]
        positional = [kind for kind in kinds if kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
        return len(positional) > 2 or inspect.Parameter.VAR_POSITIONAL in kinds

    def accepts(self, keyword: str) -> bool:
        """Whether the function names this keyword, or takes any through `**settings`."""
        parameters = self._signature.parameters
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        return takes_any or keyword in parameters

    def has_setting(self, keyword: str) -> bool:
        """Whether this keyword is one of the settings, or would go into `**settings`."""
        is_extra = self.accepts(keyword) and keyword not in self._signature.parameters
        return keyword in self.settings or (is_extra and keyword not in CALL_OPTIONS)

    def refuse_unknown(self, keywords: Iterable[str], set_by_caller: Sequence[str] = ()) -> None:
        """Refuse keywords that are no settings, or that the caller sets itself."""
        for keyword in keywords:
            if not self.has_setting(keyword) or keyword in set_by_caller:
                raise ValueError(f"`{keyword}` is not a setting of {self.name}.")

    def presets_for(self, image_shape: Sequence[int]) -> Presets:
        if callable(self.presets):
            return self.presets(image_shape[:2])
        return self.presets or {DEFAULT_PRESET: {}}

    def resolve(self, image_shape: Sequence[int], given: Settings) -> Settings:
        """Return every setting's checked value: as given, or else the preset's or the default."""
        given = self.bound | given
        if self.is_declared:
            given = {name: value for name, value in given.items() if value is not None}
        values = {name: setting.default for name, setting in self.settings.items()}
        if self.presets:
            presets, preset = self.presets_for(image_shape), given.get("preset", DEFAULT_PRESET)
            check_choice("preset", preset, presets)
            values |= {name: value for name, value in presets[preset].items() if name in values}
        values |= given
        for name, setting in self.settings.items():
            if setting.is_required and name not in given:
                raise ValueError(f"{self.name} needs a value for `{name}`.")
            if self.is_declared:
                setting.check(values[name])
        return values

    def for_rows(self, settings: Settings, count: int, rows: np.ndarray) -> Settings:
        """Of the settings that were given for each of `count` images, keep these rows."""
        taken = {}
        for name, setting in self.settings.items():
            if name in settings and setting.has_rows(settings[name]):
                values = to_numpy(settings[name])
                check_per_image(name, np.empty(len(values)), count)
                taken[name] = values[rows]
        return settings | taken

    def call(
        self, model: Classifier, images: np.ndarray, targets: Labels | None, **keywords: object
    ) -> Any:
        """Call the function. Of `key`, `ids` and `progress`, it gets those that it takes."""
        keywords = self.bound | keywords
        if not self.is_built_in:
            images = as_floats(images)
        for option in CALL_OPTIONS:
            if not self.accepts(option):
                keywords.pop(option, None)
        if targets is None and not self.takes_targets:
            return self.function(model, images, **keywords)
        return self.function(model, images, targets, **keywords)

    def check_result(self, result: object, expected: type[AResult], count: int) -> AResult:
        """Return the function's result for `count` images in NumPy, if it is what it should be."""
        if not isinstance(result, expected):
            raise TypeError(
                f"{self.name} returned {type(result).__name__}, not a jaxperturb."
                f"{expected.__name__}. Explanation.from_maps and Attack.from_images make results "
                "from arrays."
            )
        if not result.is_batch or len(result) != count:
            raise ValueError(f"{self.name} did not return one row for each of {count} images.")
        return jax.device_get(result)


def declaration_of(method: Callable[..., object]) -> Declaration:
    """What a callable has declared, or else what its signature says."""
    if not callable(method):
        raise TypeError(f"A method is a function such as jaxperturb.pgd, not {method!r}.")
    if isinstance(method, partial) and not method.args:
        inner = declaration_of(method.func)
        return replace(inner, bound=inner.bound | method.keywords)
    declared = getattr(method, _ATTRIBUTE, None)
    # `functools.wraps` copies the attribute to a wrapper, which is another method.
    if isinstance(declared, Declaration) and declared.function is method:
        return declared
    return Declaration(method)


def declare(
    *,
    presets: Presets | Callable[[Sequence[int]], Presets] | None = None,
    variants: Mapping[str, Settings] | None = None,
    search: type[SearchMethod] | None = None,
    is_quick: bool = False,
    always_targeted: bool = False,
) -> Callable[[Callable[Arguments, Returned]], Callable[Arguments, Returned]]:
    """Decorate a method's function, so that its settings are checked and its presets applied.

    The signature is the declaration: each keyword's type, default and `Range`, and whether it is
    `PerImage`. The docstring's "Args:" section is its help. Command-line options, sweeps and
    `settings.json` are derived from those. A setting that is passed as None takes its default.

    Args:
        presets: For each name that the `preset` keyword may take, the settings that it changes.
            Or a function from the images' (H, W) to that. It must have a "default".
        variants: More names for the method, with the settings that each stands for.
        search: For an attack, the `AttackMethod` that it runs. `robustness` can then share one
            compiled program among all radii.
        is_quick: Whether an explainer takes only about one pass through the network for an image.
            A run then gives it larger batches, and does not classify its perturbed images.
        always_targeted: Whether an attack needs a target class, and has no `targeted` keyword.

    Returns:
        The decorator.

    Example:
        >>> import jaxperturb as jp
        >>> @jp.declare(presets={"default": {}, "quick": {"steps": 5}})
        ... def method(model, images, targets, *, preset=None, steps: int = 50):
        ...     return steps
        >>> method(jp.Classifier(lambda x: x), None, None, preset="quick")
        5
    """

    def decorate(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
        signature = inspect.signature(function)

        @wraps(function)
        def method(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
            call = signature.bind(*args, **kwargs)
            model, *others = call.arguments.values()
            check_model(model)
            image_shape = (
                compact_pixels_for(model, others[0]).shape[1:] if callable(presets) else ()
            )
            given = {
                name: call.arguments[name] for name in declared.settings & call.arguments.keys()
            }
            call.arguments.update(declared.resolve(image_shape, given))
            call.apply_defaults()
            return function(*call.args, **call.kwargs)

        declared = Declaration(
            method, presets, variants or {}, search, is_quick, always_targeted, is_declared=True
        )
        setattr(method, _ATTRIBUTE, declared)
        method.__doc__ = _with_preset_table(declared)
        return method

    return decorate


def _with_preset_table(declared: Declaration) -> str | None:
    """Put the presets' real values into the docstring, so that `help` cannot be out of date."""
    docstring = declared.function.__doc__
    if not (docstring and declared.presets):
        return docstring
    columns = dict(declared.presets_for((_SHOWN_SIDE, _SHOWN_SIDE)))
    heading = "Presets:"
    if callable(declared.presets):
        small = declared.presets_for((_SHOWN_SMALL_SIDE, _SHOWN_SMALL_SIDE))[DEFAULT_PRESET]
        columns[f"default at {_SHOWN_SMALL_SIDE} pixels"] = small
        heading = f"Presets, for images of {_SHOWN_SIDE} pixels:"
    rows = [["", *columns]]
    for name, parameter in inspect.signature(declared.function).parameters.items():
        values = [column.get(name, parameter.default) for column in columns.values()]
        cells = [f"{value:.4g}" if isinstance(value, float) else repr(value) for value in values]
        if len(set(cells)) > 1:
            rows.append([name, *cells])
    if len(rows) == 1:
        return docstring
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    before, returns, after = inspect.cleandoc(docstring).partition("\nReturns:")
    return f"{before}\n{heading}\n{indent(table, '    ')}\n{returns}{after}"
