"""A repeated command takes its programs from the cache, but never another call's."""

from dataclasses import replace
from functools import wraps

import jax
import numpy as np
import pytest

import jaxperturb as jp
from jaxperturb.cli import trace_cache
from jaxperturb.model.graph.operators import OPERATORS
from jaxperturb.runtime import compilation
from tests.helpers import assert_close, output_of


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """The names of the functions that are traced for the cache, which is on."""
    names, trace = [], trace_cache._trace
    monkeypatch.setenv("JAXPERTURB_CACHE", str(tmp_path))
    monkeypatch.setattr(compilation, "compiler", compilation.compiler)
    monkeypatch.setattr(
        trace_cache, "_trace", lambda call: names.append(call.traced.__name__) or trace(call)
    )
    trace_cache.cache_traces()
    return names


def anew(call, *args, **keywords):
    """Make a call as a new process would, which has compiled nothing."""
    compilation._numbered_trace.clear_cache()
    return call(*args, **keywords)


def test_a_repeated_attack_is_not_traced_and_has_the_same_result(model, images, traces, tmp_path):
    first = anew(jp.pgd, model, images[:2], None, eps=0.1, steps=3)
    assert len(list(tmp_path.glob("traces/*"))) == len(traces) and "work" in traces
    traces.clear()
    again = anew(jp.pgd, model, images[:2], None, eps=0.1, steps=3)
    assert not traces
    compilation.compiler = compilation.Call.compile
    expected = anew(jp.pgd, model, images[:2], None, eps=0.1, steps=3)
    for found in first, again:
        assert_close(found.adversarial, expected.adversarial, 1e-6)


def test_other_models_settings_code_and_damage_are_traced(
    model, images, traces, tmp_path, monkeypatch
):
    graph = model.function
    nodes = tuple(node._replace(op="tanh") if node.op == "silu" else node for node in graph.nodes)

    def check(count, function=graph, mean=0.0):
        other = jp.Classifier(function, model.weights, input_shape=(20, 24, 3), mean=mean)
        assert_close(anew(other, images[:1]), other.apply(images[:1]), 5e-3)
        assert len(traces) == count

    check(1)
    check(1)
    check(2, mean=0.5)
    check(3, replace(graph, nodes=nodes))
    with jax.default_matmul_precision("bfloat16"):
        check(4)
    for entry in tmp_path.glob("traces/*"):
        entry.write_bytes(entry.read_bytes()[:-1])
    check(5)
    check(5)
    monkeypatch.setattr(trace_cache, "_surroundings", lambda: "another release")
    check(6)


@jp.pytree
class Dimmed(jp.Defender):
    def apply(self, model, images, key):
        return model.apply(images / 2, key)


def _mean_colour(x):
    return x.mean((1, 2))


def test_the_users_own_code_is_never_cached(model, images, traces, monkeypatch):
    monkeypatch.setitem(OPERATORS, "registered:mine", jax.nn.silu)
    nodes = model.function.nodes
    nodes = [node._replace(op="registered:mine") if node.op == "silu" else node for node in nodes]
    registered = jp.Classifier(replace(model.function, nodes=tuple(nodes)), model.weights)
    disguised = jp.Classifier(wraps(jp.pgd)(lambda x: model.apply(x)))
    for own in Dimmed()(model), jp.Classifier(_mean_colour), registered, disguised:
        assert np.isfinite(anew(own, images[:1])).all()
    assert not traces


@pytest.mark.slow
def test_the_second_command_finds_every_trace_of_the_first(launch, photo, tmp_path):
    def entries_after(out):
        options = "--model", "resnet18.a1_in1k", "--input-shape", "32x32x3", "--out", out
        output_of(launch("attack", photo("a.png"), *options, JAXPERTURB_CACHE="cache"))
        return {entry.name: entry.stat().st_ino for entry in tmp_path.glob("cache/traces/*")}

    assert entries_after("first") == entries_after("second") != {}
