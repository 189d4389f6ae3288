"""What decides the results of a user's function, listed so that it can be digested."""

import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType

import jax
import numpy as np

PLAIN = str, bytes, int, float, type(None), np.generic, np.ndarray, jax.Array


def _code_parts(code: CodeType) -> Iterator[object]:
    """A function's instructions, names and constants, without its file or its line numbers."""
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_parts(constant)
        else:
            # A set's order changes from one process to the next.
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


class CodeWalk:
    """Lists what decides a function's results, as far as that lies in its own package.

    That is its code, its defaults, and the functions, classes and plain values that it names. Lists
    and dicts that it names are left out, since a function may use one to log or to cache.
    """

    def __init__(self, module: str) -> None:
        self.package = module.partition(".")[0]
        self.seen: dict[int, object] = {}

    def parts(self, value: object) -> Iterator[object]:
        if isinstance(value, PLAIN):
            is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
                value.dtype, jax.dtypes.prng_key
            )
            yield jax.random.key_data(value) if is_key else value  # type: ignore[arg-type]
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            for inner in self._inside(value):
                yield from self.parts(inner)

    def _is_own(self, value: object) -> bool:
        return str(getattr(value, "__module__", "")).partition(".")[0] == self.package

    def _inside(self, value: object) -> list[object]:
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.items()]
        if inspect.ismethod(value):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget]
        if not self._is_own(value):
            return []
        if hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        if inspect.isfunction(value):
            code = value.__code__
            named = [value.__globals__.get(name) for name in _names_in(code)]
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            defaults = [value.__defaults__, *(value.__kwdefaults__ or {}).items()]
            return [repr(list(_code_parts(code))), *defaults, *named, *captured]
        members = getattr(value, "__dict__", {})
        own = [(name, v) for name, v in members.items() if name == "__call__" or name[:2] != "__"]
        return [*own, *value.__bases__] if isinstance(value, type) else [*own, type(value)]
