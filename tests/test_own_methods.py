"""A user's method, or a new one in the registry, runs wherever a built-in one does."""

import inspect
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import jaxperturb as jp
from jaxperturb import registry
from jaxperturb.cli.method_options import described_in_source
from jaxperturb.engine.declaration import declaration_of
from tests.cli.conftest import cli, table  # noqa: F401
from tests.helpers import assert_close, linear_model, random_array

EXAMPLES = Path(__file__).parents[1] / "examples"
MOMENTUM = f"{EXAMPLES / 'momentum_attack.py'}:momentum"
HIDE_CELLS = f"{EXAMPLES / 'grid_explainer.py'}:hide_cells"
SHAPE = (4, 6, 3)
WEIGHTS = random_array(72, 2)
MODEL = linear_model(SHAPE, 2, WEIGHTS)
PIXELS = np.random.default_rng(0).integers(100, 156, (6, *SHAPE), np.uint8)
IMAGES = PIXELS / np.float32(255)
DIFFERENCE = WEIGHTS[:, 1] - WEIGHTS[:, 0]
LEADS = (IMAGES.reshape(6, -1) - 0.5) @ DIFFERENCE
LABELS = np.int32(LEADS > 0)
LEAST = np.abs(LEADS) / np.abs(DIFFERENCE).sum()
RADII = [float(radius) for radius in np.quantile(LEAST, [0.3, 0.7])]
DATA = jp.Dataset(PIXELS, LABELS)


def worst_case(model, images, labels, *, key, ids, progress, eps=0.1, scale=1.0):
    """The exact L∞ attack on the linear model, in NumPy and without an annotation."""
    sign = np.sign(DIFFERENCE).reshape(SHAPE) * (1 - 2 * labels[:, None, None, None])
    return jp.Attack.from_images(model, images, images + scale * eps * sign, labels)


def brightness(model, images, targets, **settings):
    maps = images[..., settings.get("channel", 0)] * targets[:, None, None]
    return jp.Explanation.from_maps(model, images, maps, targets)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])


@pytest.fixture
def run(cli, model_file, images):  # noqa: F811
    np.savez("data.npz", images=np.uint8(255 * images[:3]), labels=[0, 1, 2])
    return lambda *words, code=0: cli(*words, "data.npz", "--model", model_file, code=code)


@pytest.mark.parametrize("name", ["momentum_attack.py", "grid_explainer.py"])
def test_the_examples_are_short(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 30


@pytest.mark.parametrize("attack", [worst_case, MOMENTUM, ["pgd", partial(worst_case, scale=1.0)]])
@pytest.mark.slow
def test_a_users_attack_gives_the_exact_curve(attack):
    curve = jp.robustness(MODEL, IMAGES, LABELS, eps=RADII, attack=attack)
    np.testing.assert_array_equal(curve.robust, np.array(RADII)[:, None] < LEAST)
    assert not curve.flipped_by_noise.any()


def test_a_curve_believes_neither_an_attacks_radius_nor_its_verdict():
    with pytest.raises(ValueError, match=r"was given eps .* but moved an image by"):
        jp.robustness(MODEL, IMAGES, LABELS, eps=0.01, attack=worst_case, scale=2.0)

    def boasting(model, images, labels, **settings):
        return jp.Attack.from_images(model, images, images, 1 - labels)

    assert jp.robustness(MODEL, IMAGES, LABELS, eps=1e-5, attack=boasting).robust.all()
    assert not any(row["success"] for row in jp.run_files(boasting, MODEL, DATA, "run"))


def test_a_method_that_returns_something_else_is_named():
    def bare(model, images, labels, **settings):
        return images

    with pytest.raises(TypeError, match=r"bare returned ndarray.*from_images"):
        jp.robustness(MODEL, IMAGES, LABELS, attack=bare)
    with pytest.raises(ValueError, match=r"bare returns ndarray.*from_maps"):
        jp.run_files(bare, MODEL, DATA, "run")
    assert not Path("run").exists()


def test_the_example_explainer_finds_what_each_cell_adds_to_a_linear_model():
    found = registry.load_method(HIDE_CELLS)(MODEL, IMAGES, 1, cells=2)
    terms = (IMAGES - 0.5) * DIFFERENCE.reshape(1, *SHAPE)
    assert_close(found.attribution[..., 0], terms.reshape(6, 2, 2, 2, 3, 3).sum((2, 4, 5)), 1e-4)


def test_plain_functions_are_swept():
    attacks = jp.sweep(worst_case, MODEL, IMAGES, LABELS, grid={"eps": RADII})
    assert [row["success"] for row in attacks.table()] == [r > d for r in RADII for d in LEAST]
    maps = jp.sweep(brightness, MODEL, IMAGES, 1, grid={"channel": [0, 2]})
    assert_close(maps[1].result.attribution[..., 0], IMAGES[..., 2])
    assert jp.contact_sheet(maps).width > 0


@pytest.mark.slow
def test_plain_functions_stream_into_run_folders():
    attacked = jp.run_files(worst_case, MODEL, DATA, "attack", eps=RADII[1], save_every=4)
    assert [row["success"] for row in attacked] == (RADII[1] > LEAST).tolist()
    assert attacked.settings["eps"] == RADII[1] and attacked.settings["scale"] == 1
    explained = jp.run_files(brightness, MODEL, DATA, "explain", target=1, channel=2, scores=True)
    saved = np.load(f"explain/arrays/{explained[3]['name']}.npz")
    assert_close(saved["attribution"][..., 0], IMAGES[3, ..., 2])
    assert "brightness" in Path("explain/report.html").read_text()
    curve = jp.run_files(jp.robustness, MODEL, DATA, "curve", attack=worst_case, eps=RADII)
    assert curve.summary["accuracy"] == [np.mean(radius < LEAST) for radius in RADII]


SOURCE = """
import jaxperturb as jp

CHANNEL = {channel}

def pick(images):
    return images[..., CHANNEL] {sign} 1

def method(model, images, targets, *, std=1) -> jp.Explanation:
    return jp.Explanation.from_maps(model, images, pick(images), targets)
"""


def _defined(source):
    scope = {"__name__": "notebook"}
    exec(source, scope)
    return scope["method"]


def test_a_run_resumes_only_with_the_same_code_and_settings():
    source = SOURCE.format(channel=0, sign="+")
    jp.run_files(_defined(source), MODEL, DATA, "run", figures=0)
    # Lines above it, and other code in its file, do not change a method.
    jp.run_files(_defined(f"\n\nother = 1\n{source}"), MODEL, DATA, "run", figures=0)
    for edit in ({"channel": 1, "sign": "+"}, {"channel": 0, "sign": "-"}):
        with pytest.raises(ValueError, match="other code for the method"):
            jp.run_files(_defined(SOURCE.format(**edit)), MODEL, DATA, "run", figures=0)
    # The run has a "std" of its own, which must not hide the method's.
    with pytest.raises(ValueError, match=r"std 1 \(not 2\)"):
        jp.run_files(partial(_defined(source), std=2), MODEL, DATA, "run", figures=0)


@pytest.mark.slow
def test_the_example_attack_runs_in_every_command(run, table):  # noqa: F811
    options = "--method", MOMENTUM, "--decay", 0.5, "--eps", "100/255", "--target", 4
    assert "eps 100/255" in run("attack", *options, "--set", "norm=linf", "--out", "a")
    assert json.loads(Path("a/settings.json").read_text())["decay"] == 0.5
    rows = table("a/results.csv")
    assert [r["success"] == "True" for r in rows] == [
        r["adversarial_prediction"] == "4" for r in rows
    ]
    run("evaluate", "--attack", MOMENTUM, "--decay", 0.5, "--eps", 0.4, "--out", "e")
    assert all(row["flipped_at"] == "0.4" for row in table("e/results.csv"))
    run("sweep", "--method", MOMENTUM, "--set", "decay=0,1", "--out", "s")
    assert [row["decay"] for row in table("s/sweep.csv")] == ["0", "1"] * 3


def test_the_example_explainer_runs_in_every_command(run, table):  # noqa: F811
    assert "cells 2" in run("explain", "--method", HIDE_CELLS, "--cells", 2, "--out", "e")
    name = table("e/results.csv")[0]["name"]
    assert np.load(f"e/arrays/{name}.npz")["mask"].shape == (2, 2)
    assert "--cells" in run("explain", "--method", HIDE_CELLS, "--help")
    run("sweep", "--method", HIDE_CELLS, "--set", "cells=2", "--seeds", 2, "--out", "s")
    assert Path("s/sweep.png").is_file()


NEW_ATTACK = '''
from typing import Annotated
import jaxperturb as jp

@jp.pytree
class Signs(jp.AttackMethod):
    stride: float = jp.per_image(default=0.5)

    def move(self, x, memory, task, step):
        return x + self.stride * self.ball.direction(step.ascent), memory

@jp.declare(search=Signs, variants={"signs-margin": {"loss": "margin"}})
def signs(model, images, labels=None, *, eps: jp.PerImage = 0.4, loss: str = "cross-entropy",
          stride: Annotated[jp.PerImage, jp.Range(0, 1)] = 0.5, key=0, ids=None, progress=None
          ) -> jp.Attack:
    """Take sign steps.

    Args:
        stride: The length of a stride.
    """
    method, options = Signs.from_arguments(locals())
    return method.attack(**options)
'''


def test_one_line_in_the_registry_puts_a_method_everywhere(run, table, monkeypatch):  # noqa: F811
    Path("new_attack.py").write_text(NEW_ATTACK)
    monkeypatch.setitem(registry.ATTACKS, "signs", "new_attack:signs")
    assert "The length of a stride" in run("attack", "--help")
    assert "from 0 to 1, not 2" in run("attack", "--method", "signs", "--stride", 2, code=2)
    assert "--stride is not a setting of --method pgd" in run("attack", "--stride", 1, code=2)
    assert "Attack by signs" in run("attack", "--method", "signs", "--stride", 0.1, "--out", "a")
    run("sweep", "--method", "signs", "--set", "stride=0,0.1", "--out", "s")
    assert len(table("s/sweep.csv")) == 6
    curve = jp.robustness(MODEL, IMAGES, LABELS, eps=RADII, attack="signs-margin")
    np.testing.assert_array_equal(curve.robust, np.array(RADII)[:, None] < LEAST)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("lime", "Choose from meaningful, pixel-mask"),
        ("no_such_module:method", "Cannot find the module no_such_module"),
        ("missing.py:method", "no file missing.py"),
        ("json:method", "json has no function 'method'"),
        (MOMENTUM, "returned Attack, not a jaxperturb.Explanation"),
    ],
)
def test_a_wrong_method_is_named(run, method, message):
    assert message in run("explain", "--method", method, code=2)


@pytest.mark.parametrize("name", registry.all_methods())
def test_a_built_in_method_is_exported_and_its_help_needs_no_import(name):
    function = registry.load_method(name)
    assert getattr(jp, function.__name__) is function
    described = described_in_source(registry.all_methods()[name])
    for setting in declaration_of(function).settings.values():
        assert described[setting.name].help == setting.help != ""
        assert described[setting.name].is_flag == (setting.types == (bool,))


@pytest.mark.parametrize(
    ("function", "pure"), [(jp.pgd, jp.PGD), (jp.apgd, jp.APGD), (jp.fool, jp.Fool)]
)
def test_an_attack_has_one_default_at_both_levels(function, pure):
    defaults = {name: p.default for name, p in inspect.signature(function).parameters.items()}
    assert pure.from_arguments(defaults)[0] == pure()


def test_help_shows_the_values_that_a_preset_really_has():
    rows = {
        line.split()[0]: line.split()[1:] for line in jp.pixel_mask.__doc__.splitlines() if line
    }
    assert rows["steps"][:3] == ["64", "300", "600"] and rows["l1"] == ["12", "1", "1", "6"]
