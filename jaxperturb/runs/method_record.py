"""What a run folder records of its method, so that a resumed run cannot mix two methods' rows."""

import numpy as np

from jaxperturb.engine.declaration import Declaration, declaration_of
from jaxperturb.engine.settings import Settings
from jaxperturb.runs.code_parts import PLAIN, CodeWalk
from jaxperturb.runs.fingerprints import fingerprint

# `settings.json` has entries of its own with these names, which a method's settings might share.
_TAKEN_NAMES = {"command", "method", "seed", "target", "scores", "boxes", "floats", "model", "data"}
_TAKEN_NAMES |= {"mean", "std", "task", "tolerance", "device", "inputs", "figures", "input_shape"}


def code_fingerprint(method: Declaration) -> str:
    """A digest of a user's method, which changes when they edit it."""
    function = method.function
    walk = CodeWalk(method.name.partition(":")[0])
    return fingerprint(*walk.parts(function), *walk.parts(tuple(method.bound.items())))


def describe_method(method: Declaration) -> str:
    """A method as text that tells it from every other: its name, and the digest of a user's own."""
    if method.is_built_in and not method.bound:
        return method.name
    return f"{method.name} (code {code_fingerprint(method)})"


def recorded(value: object) -> object:
    """A setting's value in a form that JSON can hold, and that is the same in the next process."""
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, list | tuple | range):
        return [recorded(item) for item in value]
    if isinstance(value, dict):
        return {str(name): recorded(item) for name, item in value.items()}
    if callable(value):
        return describe_method(declaration_of(value))
    return np.asarray(value) if hasattr(value, "__array__") else repr(value)


def settings_record(settings: Settings) -> Settings:
    """The entries of `settings.json` for a method's settings."""
    return {
        f"method_{name}" if name in _TAKEN_NAMES else name: recorded(value)
        for name, value in settings.items()
    }


def method_record(method: Declaration, settings: Settings) -> Settings:
    """`settings_record`, and for a user's method the digest of its code."""
    if method.is_built_in:
        return settings_record(settings)
    # The bound settings are among the entries already.
    digest = code_fingerprint(declaration_of(method.function))
    return settings_record(settings) | {"method_fingerprint": digest}
