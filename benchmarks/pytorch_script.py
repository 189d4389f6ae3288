"""What a PyTorch user would write for one photograph: `METHOD MODEL PHOTO OUT`.

It imports nothing of this project, and no library of explanations or attacks.
"""

import sys

import timm
import torch
from PIL import Image
from timm import data as timm_data
from torch.nn import functional
from torchvision.transforms.functional import to_pil_image

method, name, photograph, out = sys.argv[1:]
network = timm.create_model(name, pretrained=True).eval().requires_grad_(False)
transform = timm_data.create_transform(**timm_data.resolve_model_data_config(network))
*resize_and_crop, normalize = transform.transforms
image = type(transform)(resize_and_crop)(Image.open(photograph).convert("RGB"))[None]

if method == "grad-cam":
    features = network.forward_features(normalize(image)).requires_grad_()  # type: ignore[operator]
    (gradient,) = torch.autograd.grad(network.forward_head(features).max(), features)  # type: ignore[operator]
    evidence = (features * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()
    result = functional.interpolate(evidence / evidence.max(), image.shape[2:], mode="bilinear")
else:
    eps = 8 / 255
    label = network(normalize(image)).argmax(1)
    result = (image + eps * (2 * torch.rand_like(image) - 1)).clamp(0, 1)
    for _ in range(40):
        logits = network(normalize(result.requires_grad_()))
        if logits.argmax(1) != label:
            break
        (gradient,) = torch.autograd.grad(functional.cross_entropy(logits, label), result)
        result = (
            (result.detach() + eps * gradient.sign()).clamp(image - eps, image + eps).clamp(0, 1)
        )
to_pil_image(result[0].detach()).save(out)
