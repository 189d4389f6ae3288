import gc
import os
from math import inf

import jax
import pytest
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.runtime import limits

GIGABYTE = 2**30
VERSION_2 = "0::/job/step"
VERSION_1 = "4:memory:/job\n3:cpu,cpuacct:/job"


@pytest.mark.parametrize(
    ("membership", "files", "slurm", "expected"),
    [
        (VERSION_2, {"job/step/memory.max": "max", "cpu.max": "max 100000"}, {}, (inf, inf)),
        (
            VERSION_2,
            {"job/step/memory.max": "max", "job/memory.max": GIGABYTE, "job/cpu.max": "150 100"},
            {"MEM_PER_NODE": 4096},
            (GIGABYTE, 2),
        ),
        (
            VERSION_1,
            {
                "memory/job/memory.limit_in_bytes": 3 * GIGABYTE,
                "cpu,cpuacct/job/cpu.cfs_quota_us": 400,
                "cpu,cpuacct/job/cpu.cfs_period_us": 100,
            },
            {},
            (3 * GIGABYTE, 4),
        ),
        ("", {}, {"MEM_PER_CPU": 512, "CPUS_ON_NODE": 4}, (2 * GIGABYTE, inf)),
    ],
)
def test_the_tightest_limit_applies(tmp_path, monkeypatch, membership, files, slurm, expected):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "membership")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "environ", {f"SLURM_{k}": str(v) for k, v in slurm.items()})
    assert (limits.memory_limit.__wrapped__(), limits.core_limit.__wrapped__()) == expected


@pytest.mark.slow
def test_a_deleted_models_weights_and_programs_are_freed(images):
    def live_after(width):
        layers = nn.Conv2d(3, width, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3)
        model = tb.convert(nn.Sequential(*layers), images.shape[1:])
        jp.pgd(model, images, steps=2)
        jp.grad_cam(model, images)
        del model
        gc.collect()
        return len(jax.devices()[0].client.live_executables()), len(jax.live_arrays())

    counts = [live_after(width) for width in (2, 3, 4, 5)]
    assert counts[3] <= counts[1]
