"""A method's settings, as its function's signature and docstring declare them."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import inf
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin

import numpy as np

from jaxperturb.checks import check_choice, check_count, check_numbers, is_traced
from jaxperturb.docstrings import argument_help
from jaxperturb.types import AnyArray

MAX_STEPS = 1_000_000
MAX_SAMPLES = 65_536
# Every method takes these from its caller, so they are not settings of its own.
CALL_OPTIONS = ("key", "ids", "progress")
# The model, the images, and their targets or labels.
_LEADING_ARGUMENTS = 3

# Values by the names of a method's keywords. Each method has its own, of its own types.
Settings: TypeAlias = dict[str, Any]
Marker = TypeVar("Marker")


@dataclass(frozen=True)
class Range:
    """The values that a setting may take, to write in its annotation. Both ends are allowed.

    Attributes:
        least: The smallest value.
        most: The largest value. By default there is none.

    Example:
        >>> from typing import Annotated
        >>> import jaxperturb as jp
        >>> @jp.declare()
        ... def method(model, images, targets, *, decay: Annotated[float, jp.Range(0, 1)] = 0.5):
        ...     ...
        >>> method(jp.Classifier(lambda x: x), None, None, decay=2)
        Traceback (most recent call last):
        ValueError: decay is a number from 0 to 1, not 2.
    """

    least: float = 0
    most: float = inf


@dataclass(frozen=True)
class EachImage:
    """Marks a setting that may be given for each image. One image's value has `rank` axes."""

    rank: int = 0


# A number of at least 0, or one for each image. A sweep puts all its values into one batch.
PerImage: TypeAlias = Annotated[float | Sequence[float] | AnyArray, EachImage(), Range(0)]
Steps: TypeAlias = Annotated[int, Range(0, MAX_STEPS)]
Samples: TypeAlias = Annotated[int, Range(1, MAX_SAMPLES)]


def _parts(annotation: object) -> Iterator[object]:
    """Take an annotation apart into its types, its literal values and its markers."""
    origin = get_origin(annotation)
    if origin in (Annotated, Union, UnionType):
        for part in get_args(annotation):
            yield from _parts(part)
    elif origin is Literal:
        yield from get_args(annotation)
    elif annotation not in (None, NoneType):
        yield origin or annotation


def _last(parts: Sequence[object], kind: type[Marker]) -> Marker | None:
    """The outermost marker of a kind, which overrides that of an alias."""
    return next((part for part in reversed(parts) if isinstance(part, kind)), None)


@dataclass(frozen=True)
class Setting:
    """One keyword of a method.

    Attributes:
        name: The keyword.
        default: Its default, or `inspect.Parameter.empty` if it has none.
        help: Its text in the docstring.
        types: The classes in its annotation, or else the class of its default.
        choices: The literal strings in its annotation.
        range: The bounds in its annotation.
        each_image: Whether, and in what shape, it may be given for each image.
    """

    name: str
    default: object
    help: str = ""
    types: tuple[type, ...] = ()
    choices: tuple[str, ...] = ()
    range: Range | None = None
    each_image: EachImage | None = None

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def is_text(self) -> bool:
        """Whether a value stays text even if it looks like a number, as a layer's name may."""
        return self.types == (str,) or (bool(self.choices) and not self.types)

    def has_rows(self, value: object) -> bool:
        """Whether this value has a row for each image."""
        return self.each_image is not None and np.ndim(value) > self.each_image.rank  # type: ignore[arg-type]

    def check(self, value: object) -> None:
        """Refuse a value outside the range or the choices. A traced value cannot be checked."""
        if value is None or is_traced(value):
            return
        if self.choices and (isinstance(value, str) or not self.types):
            check_choice(self.name, value, self.choices)
        elif self.range and self.types == (int,):
            most = int(min(self.range.most, np.iinfo(np.int32).max))
            check_count(self.name, value, int(self.range.least), most)
        elif self.range:
            rank = 1 if Sequence in self.types else 0
            check_numbers(self.name, value, self.range.least, self.range.most, rank)


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """The signature with its annotations evaluated, where the function's module can do that."""
    try:
        return inspect.signature(function, eval_str=True)
    except NameError:  # a name that is imported for type checkers only
        return inspect.signature(function)


def settings_of(function: Callable[..., object]) -> dict[str, Setting]:
    """Read a method's settings: the keywords that follow the model, the images and the targets."""
    texts, settings = argument_help(function.__doc__), {}
    for place, parameter in enumerate(signature_of(function).parameters.values()):
        is_keyword = parameter.kind == parameter.KEYWORD_ONLY or (
            parameter.kind == parameter.POSITIONAL_OR_KEYWORD and place >= _LEADING_ARGUMENTS
        )
        if not is_keyword or parameter.name in CALL_OPTIONS:
            continue
        annotation = parameter.annotation
        if annotation is parameter.empty or isinstance(annotation, str):
            annotation = _guessed_type(parameter.default)
        parts = list(_parts(annotation))
        settings[parameter.name] = Setting(
            parameter.name,
            parameter.default,
            texts.get(parameter.name, ""),
            types=tuple(part for part in parts if isinstance(part, type)),
            choices=tuple(part for part in parts if isinstance(part, str)),
            range=_last(parts, Range),
            each_image=_last(parts, EachImage),
        )
    return settings


def _guessed_type(default: object) -> type | None:
    """The type of a setting without an annotation. A default of 1 does not rule out 0.5."""
    return type(default) if isinstance(default, bool | str | float) else None
