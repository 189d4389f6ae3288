"""One compiled program for a grid of settings: `python sweep.py PHOTO...`."""

import sys

import jaxperturb as jp
import torch_bridge as tb

model = tb.load("resnet18.a1_in1k")
images = jp.load_images(sys.argv[1:], model)

found = jp.sweep(jp.meaningful_perturbation, model, images, grid={"l1": [1, 10, 100]}, steps=30)
for run in found.runs:
    print(f"l1 {run.settings['l1']}: the mask keeps {run.result.mask.mean():.1%}")
jp.contact_sheet(found).save("sweep.png")
