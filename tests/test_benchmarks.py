"""That the benchmarks run and check their results. Nothing here asserts a speed."""

import json

import jax
import numpy as np
import pytest
import torch

import jaxperturb as jp
from benchmarks.__main__ import main
from benchmarks.adaptive_patches import FAINT_EPS, against_masking, against_removal
from benchmarks.arithmetic import operations
from benchmarks.case import require_close
from benchmarks.cases import CASES
from benchmarks.table import rewritten
from benchmarks.tuning import VARIANTS
from benchmarks.workload import Workload
from jaxperturb.defend.boxes import box_masks
from tests.helpers import assert_close


@pytest.mark.slow
def test_an_offline_run_prints_ratios_and_writes_json(tmp_path, capsys, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    options = "--models test_resnet --random-weights --size 32 32 --repeats 1 --no-first-calls"
    main([*options.split(), "--skip", "compiled", "--json", str(tmp_path / "out.json")])
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    seconds = {label: figures["seconds"][0] for label, figures in result["contenders"].items()}
    ours = seconds.pop("jaxperturb")
    assert result["ratios"] == {
        "plain": seconds["plain"] / ours,
        "tuned": min(seconds.values()) / ours,
    }
    assert f"{result['ratios']['plain']:.2f}x" in capsys.readouterr().out


def test_the_tuned_baseline_has_no_batch_norm_and_the_same_logits():
    workload = Workload("mobilenetv3_small_050", True, (32, 32))
    pixels = workload.tensor(workload.images(2))
    tuned = VARIANTS["channels-last"](workload.module, pixels)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in tuned.modules())
    assert_close(tuned(pixels).cpu(), workload.module(pixels).cpu(), 1e-4)


@pytest.mark.parametrize("wrong", [1.1, float("nan")])
def test_a_wrong_result_is_not_timed(wrong):
    with pytest.raises(AssertionError, match="not timing"):
        require_close("loss", [wrong], [1.0], 0.01)


def test_an_attack_that_is_weaker_or_strays_is_not_timed():
    workload = Workload("tests.helpers:tiny_module", True, (20, 24), count=4, eps=(0.2,))
    case = CASES["pgd"](workload)
    ours = case.contenders["jaxperturb"]()()
    peer = case.contenders["torchattacks"]()()
    assert case.check({"jaxperturb": ours, "peer": peer})
    images = workload.images(4)
    for wrong in images, 1 - images:
        with pytest.raises(AssertionError, match="not timing"):
            case.check({"jaxperturb": [wrong], "peer": peer})


def test_onnx_runtime_gives_our_logits():
    case = CASES["forward"](Workload("tests.helpers:tiny_module", True, (20, 24), count=3))
    names = [name for name in ("jaxperturb", "plain", "onnxruntime") if name in case.contenders]
    logits = {name: case.contenders[name]()() for name in names}
    case.check(logits)
    with pytest.raises(AssertionError, match="not timing"):
        case.check(logits | {names[-1]: -logits["plain"]})


def test_the_floor_counts_both_passes():
    workload = Workload("tests.helpers:tiny_module", True, (20, 24))
    assert operations(workload) == 2 * 2 * (10 * 12 * 27 * 8 + 5 * 6 * 72 * 16 + 160)


def test_rewriting_a_table_keeps_the_text_around_it():
    page = "Before\n<!-- a -->\nold\n<!-- end -->\nAfter\n"
    assert rewritten(page, {"a": "new\n"}) == page.replace("old", "new")


def test_each_adaptive_patch_keeps_to_its_rules(model):
    images = (
        np.random.default_rng(0).integers(0, 256, (8, 2, 3, 3)).repeat(10, 1).repeat(8, 2) / 255
    )
    images = images.astype(np.float32)
    found = jax.device_get(jp.certify_patch(model, images, size=6, masks=3))
    targets, corners = np.argsort(found.logits)[:, -2], np.full((8, 2), 3, np.int32)
    change = np.abs(against_removal(model, images, targets, corners, 6, 4) - images)
    assert change[:, 3:9, 3:9].max() == pytest.approx(FAINT_EPS, abs=1e-6)
    change[:, 3:9, 3:9] = 0
    assert change.max() < 1e-6

    failed = found[~found.certified]
    attacked = against_masking(model, failed, targets[~found.certified], 3, 4)
    is_changed = np.abs(attacked - failed.images).max(3) > 1e-6
    assert (is_changed.sum((1, 2)) == 36).all()
    assert not (is_changed & ~box_masks(failed.failed_masks[:, 0], (20, 24), np)).any()
