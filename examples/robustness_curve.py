"""How much noise the predictions can take: `python robustness_curve.py PHOTO...`."""

import sys

import jaxperturb as jp
import torch_bridge as tb

model = tb.load("resnet18.a1_in1k")
images = jp.load_images(sys.argv[1:], model)
labels = model(images).argmax(1)  # or the true classes

levels = [0.01, 0.1, 1]
found = jp.robustness(model, images, labels, eps=[level / 255 for level in levels], attack="pgd")
for level, accuracy in zip(levels, found.accuracy, strict=True):
    print(f"{level}/255: {accuracy:.0%} survive")
