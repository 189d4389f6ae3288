"""PyTorch's precision settings are global and partly hidden, so each case has its own process."""

import subprocess
import sys

import pytest

SCRIPT = """
import torch, torch_bridge as tb
b = torch.backends

def state():
    parts = b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv
    values = [part.fp32_precision for part in parts]
    for read in (torch.get_float32_matmul_precision, lambda: b.cudnn.allow_tf32):
        try:
            values.append(read())
        except RuntimeError:
            values.append("raises")
    return values

module = torch.nn.Sequential(
    torch.nn.Conv2d(3, 32, 3), torch.nn.Flatten(), torch.nn.Linear(1152, 64)
)
for setting in {settings}:
    exec(setting)
    before = state()
    assert tb.compare(module, tb.convert(module, (8, 8, 3))), setting
    assert state() == before, (setting, before, state())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ['b.cuda.matmul.fp32_precision = "tf32"', 'b.cudnn.rnn.fp32_precision = "ieee"'],
        ['b.cudnn.conv.fp32_precision = "ieee"', 'b.fp32_precision = "tf32"'],
        ['torch.set_float32_matmul_precision("medium")', "b.cudnn.allow_tf32 = False"],
    ],
)
def test_settings_work_and_are_left_as_they_were(settings):
    command = [sys.executable, "-c", SCRIPT.format(settings=settings)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
