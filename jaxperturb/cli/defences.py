"""`--defence`: putting the command's model behind a defence."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import cast

from jaxperturb import registry
from jaxperturb.cli.setting_values import guess_value
from jaxperturb.defend.own_function import Transform, transformed
from jaxperturb.defend.removal import defended
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.defender import Defender


def _settings(function: Callable[..., object], name: str, texts: list[str]) -> dict[str, object]:
    """Read SETTING=VALUE, for a class's fields, or for a function's parameters after its first."""
    parameters = list(inspect.signature(function).parameters)
    known = parameters if isinstance(function, type) else parameters[1:]
    settings = {}
    for text in texts:
        setting, _, value = (part.strip() for part in text.partition("="))
        if setting.replace("-", "_") not in known or not value:
            choices = ", ".join(known) or "none"
            raise ValueError(f"{name} takes SETTING=VALUE, not {text!r}. Its settings: {choices}.")
        settings[setting.replace("-", "_")] = guess_value(None, value)
    return settings


def behind(model: Classifier, text: str) -> Classifier:
    """Apply one --defence: a name, and then perhaps ",SETTING=VALUE"."""
    name, *texts = (part.strip() for part in text.split(","))
    found = registry.load_method(name, registry.DEFENDERS)
    if isinstance(found, Defender) and not texts:
        return found(model)
    settings = _settings(found, name, texts)
    if found is defended:
        return defended(model, **settings)  # type: ignore[arg-type]
    if isinstance(found, type) and issubclass(found, Defender):
        return found(**settings)(model)
    return transformed(model, partial(cast(Transform, found), **settings))
