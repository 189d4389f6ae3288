"""The tools that stand in for a card, and the report for those who have one."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.gpu import kernels, report
from benchmarks.gpu.compile import Counts, missed_limits

ROOT = Path(__file__).parents[2]
# A loop of unknown length, around a loop of 8 turns with a convolution, a scatter and an addition.
PROGRAM = """
%fused_scatter (a: f32[10]) -> f32[10] {
  %a = f32[10]{0} parameter(0)
  ROOT %s = f32[10]{0} scatter(%a, %a, %a), update_window_dims={}
}

%step (p: (f32[10], bf16[2,5])) -> (f32[10], bf16[2,5]) {
  %p = (f32[10]{0}, bf16[2,5]{1,0}) parameter(0)
  %x = f32[10]{0} get-tuple-element(%p), index=0
  %w = bf16[2,5]{1,0} get-tuple-element(%p), index=1
  %conv = (f32[10]{0}, u8[999]{0}) custom-call(%x, %w), custom_call_target="__cudnn$convForward"
  %scattered = f32[10]{0} fusion(%x), kind=kInput, calls=%fused_scatter
  %mask = pred[10]{0} compare(%x, %x), direction=GT
  ROOT %t = (f32[10]{0}, bf16[2,5]{1,0}) tuple(%scattered, %w)
}

%test (q: f32[]) -> pred[] {
  ROOT %q = pred[] constant(true)
}

%block (b: f32[10]) -> f32[10] {
  %b = f32[10]{0} parameter(0)
  ROOT %inner = f32[10]{0} while(%b), condition=%test, body=%step, backend_config={TRIPS}
}

ENTRY %main (m: f32[10]) -> f32[10] {
  %m = f32[10]{0} parameter(0)
  %once = f32[10]{0} copy(%m)
  ROOT %outer = f32[10]{0} while(%once), condition=%test, body=%block
}
""".replace("TRIPS", '"known_trip_count":{"n":"8"}')


def test_the_kernels_of_a_step_are_counted():
    step = kernels.Program(PROGRAM).step_kernels(8)
    moved = {kind: kernels.moved(step, kind) for kind in ("product", "scatter", "other")}
    assert moved == {"product": 40 + 20 + 40, "scatter": 40 + 40, "other": 40 + 10}
    assert kernels.launched(step, "product", "scatter", "other") == 3
    assert kernels.launched(step, "question") == 1 / 8


def test_a_step_beyond_its_limits_is_reported():
    good = Counts(256, 90, 42, in_products=22, outside=21, scratch=4, scatters=0, questions=1 / 8)
    assert not missed_limits("pixel-mask", good) + missed_limits("pixel-mask-bfloat16", good)
    assert len(missed_limits("pixel-mask", good._replace(outside=40, scatters=1, questions=1))) == 3
    assert missed_limits("pixel-mask-bfloat16", good._replace(in_products=30))


@pytest.mark.gpu
def test_a_product_rounds_to_ten_bits_unless_it_is_told_not_to():
    x, identity = np.full((256, 256), 1 + 2.0**-12, np.float32), np.eye(256, dtype=np.float32)
    assert (jax.numpy.matmul(x, identity) == 1).all()
    assert (jax.numpy.matmul(x, identity, precision="highest") == x).all()


def test_the_report_keeps_the_output_of_a_step_that_fails_or_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_LEAST_SECONDS", 0.5)
    saved = report.Report(tmp_path / "report.md", seconds=60)
    saved.step("Slow", ["-c", "import time; print('so far'); time.sleep(60)"], 2)
    assert "stopped after 2 s.\n\n    so far" in saved.path.read_text()
    assert not saved.has_failures
    saved.step("Wrong", ["-c", "raise SystemExit('broken')"], 30)
    saved.deadline = 0
    saved.step("Late", ["-c", "print('never')"], 30)
    text = saved.path.read_text()
    assert "so far" in text and "failed.\n\n    broken" in text and "for lack of time" in text
    assert saved.has_failures and "never" not in text


def _run(*arguments, **variables):
    plain = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    command = sys.executable, *arguments
    done = subprocess.run(command, cwd=ROOT, env=plain | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_on_several_cards_the_state_stays_on_its_own_and_the_results_are_one_cards():
    _run("-m", "tests.gpu.several_devices", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")


@pytest.mark.slow
def test_the_bridge_leaves_memory_for_pytorch_before_jax_opens_a_device():
    script = (
        "import os, jax, torch_bridge; jax.config.update('jax_num_cpu_devices', 2); "
        "print(os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])"
    )  # JAX refuses that setting once it has opened its devices
    assert _run("-c", script) == "false\n"


@pytest.mark.slow
def test_the_hosts_time_is_measured_with_its_transfers():
    table = _run("-m", "benchmarks.gpu.host", "--count", "32", "--repeats", "1").splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table[2:] if line]
    assert [row[3] for row in rows if "grad_cam" in row[0]] == ["1.00", "0.25"]
