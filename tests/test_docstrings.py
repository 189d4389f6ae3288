"""`help()` on any public name says all that a caller needs, and its examples run."""

import doctest
import inspect
import re

import pytest

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.docstrings import argument_help

ALIASES = {"PerImage"}


def _public_objects():
    found = {f"jp.{name}": getattr(jp, name) for name in set(jp.__all__) - ALIASES - {"losses"}}
    found |= {f"tb.{name}": getattr(tb, name) for name in tb.__all__}
    for name, loss in inspect.getmembers(jp.losses, inspect.isfunction):
        if loss.__module__ == jp.losses.__name__ and not name.startswith("_"):
            found[f"jp.losses.{name}"] = loss
    return dict(sorted(found.items()))


PUBLIC = _public_objects()


def _methods(cls):
    """The class's public methods, the inherited ones of this project too."""
    for name, method in inspect.getmembers(cls, inspect.isroutine):
        is_ours = getattr(method, "__module__", None) or ""
        if is_ours.startswith(("jaxperturb", "torch_bridge")) and (
            name in ("__init__", "__call__") or not name.startswith("_")
        ):
            yield method


def _parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize("name", PUBLIC)
def test_help_has_every_argument_and_the_result(name):
    public = PUBLIC[name]
    if inspect.isfunction(public):
        assert sorted(argument_help(public.__doc__)) == sorted(_parameters(public))
        returns_nothing = inspect.signature(public).return_annotation in (None, "None")
        assert returns_nothing or re.search("Returns:|Yields:", public.__doc__)
        return
    for method in _methods(public):
        if "Args:" in (method.__doc__ or ""):
            assert sorted(argument_help(method.__doc__)) == sorted(_parameters(method)), method


@pytest.mark.parametrize("name", PUBLIC)
def test_no_public_signature_has_any(name):
    public = PUBLIC[name]
    for function in [public] if inspect.isfunction(public) else _methods(public):
        written = inspect.unwrap(function)
        if written.__code__.co_filename.startswith("<"):  # a dataclass has made it
            continue
        signature = inspect.getsource(written).split('"""')[0].split(":\n")[0]
        assert not re.search(r"\bAny\b", signature), function


@pytest.mark.docs
@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = PUBLIC[name]
    assert ">>>" in public.__doc__
    owners = [public, *vars(public).values()] if inspect.isclass(public) else [public]
    owners += [jp.Attack.plot] if public is jp.Attack else []
    runner = doctest.DocTestRunner()
    for owner in owners:
        if isinstance(docstring := getattr(owner, "__doc__", None), str) and ">>>" in docstring:
            scope = {"__name__": "__main__"}
            runner.run(doctest.DocTestParser().get_doctest(docstring, scope, name, None, 0))
    assert runner.tries and not runner.failures
