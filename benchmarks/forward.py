"""Forward passes alone, which carry Square, RISE, occlusion, scores and certificates."""

import io
import warnings
from functools import partial

import numpy as np
import onnxruntime
import torch
from torch import nn

from benchmarks.case import (
    OURS,
    Call,
    Case,
    Output,
    after_conversion,
    require_close,
    torch_contenders,
)
from benchmarks.workload import Workload
from jaxperturb.runtime.threads import usable_cores

ONNX_RUNTIME = "onnxruntime"


def _onnx_runtime(workload: Workload, pixels: torch.Tensor) -> Call:
    """Export the module for this batch, and open it with all of ONNX Runtime's optimisations."""
    exported = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of tracing, which the check covers
        torch.onnx.export(workload.module.eval(), (pixels,), exported, dynamo=False)  # type: ignore[arg-type]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(exported.getvalue(), options)
    inputs = {session.get_inputs()[0].name: pixels.numpy()}
    return lambda: session.run(None, inputs)[0]


def forward(workload: Workload, count: int) -> Case:
    images = workload.images(workload.count or count)
    pixels = workload.tensor(images)

    def theirs(module: nn.Module) -> Output:
        with torch.no_grad():
            return module(pixels).cpu().numpy()

    def check(logits: dict[str, Output]) -> None:
        for name, found in logits.items():
            require_close(f"{name}'s logits", np.asarray(found), logits["plain"], 1e-2)

    contenders = {
        OURS: after_conversion(workload, lambda: workload.model(images)),
        **torch_contenders(workload, theirs),
    }
    if workload.device == "cpu":
        contenders[ONNX_RUNTIME] = partial(_onnx_runtime, workload, pixels)
    return Case(f"{len(images)} images", len(images), contenders, check)
