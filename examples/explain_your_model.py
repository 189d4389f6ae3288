"""Explain a PyTorch model of your own: `python explain_your_model.py PHOTO...`."""

import sys

import timm

import jaxperturb as jp
import torch_bridge as tb

module = timm.create_model("resnet18.a1_in1k", pretrained=True)  # any torch.nn.Module
model = tb.convert(module, (224, 224, 3), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
assert tb.compare(module, model).ok

run = jp.run_files(jp.meaningful_perturbation, model, sys.argv[1:], "runs/explained")
for number, row in enumerate(run.rows):
    marked = (run.arrays(number)["saliency"] > 0.5).mean()
    print(f"{row['file']}: {marked:.0%} of the image holds class {row['target']}")
print(f"Open {run.path / 'report.html'}")
