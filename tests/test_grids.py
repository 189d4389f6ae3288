"""Grad-CAM's default layer and its grid, in transformers of unusual builds."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.model.grids import Grid, Grids
from tests.helpers import assert_close, channels_first

WIDTH = 8


class Block(nn.Module):
    """Attention, with names that do not say what its parts are, since grids must not use them."""

    def __init__(self):
        super().__init__()
        self.a = nn.LayerNorm(WIDTH)
        self.b, self.c, self.d = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, context=None):
        y = self.a(x)
        context = y if context is None else context
        return x + (self.b(y) @ self.c(context).mT).softmax(2) @ self.d(context)


class Transformer(nn.Module):
    """4 × 4 patches between extra tokens. With `queries`, a second tower reads them."""

    def __init__(self, before, after, queries=0):
        super().__init__()
        self.embed = nn.Conv2d(3, WIDTH, 4, 4)
        self.first, self.last, self.reader = Block(), Block(), Block()
        self.end = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 3)
        sizes = before, after, queries
        self.extras = nn.ParameterList(torch.randn(1, size, WIDTH) for size in sizes)

    def forward(self, x):
        before, after, queries = (extra.expand(len(x), -1, -1) for extra in self.extras)
        parts = [before, self.embed(x).flatten(2).mT, after]
        tokens = self.last(self.first(torch.cat([part for part in parts if part.shape[1]], 1)))
        if queries.shape[1]:
            return self.head(self.end(self.reader(queries, tokens)).mean(1))
        return self.head(self.end(tokens)[:, 0 if before.shape[1] else -1])


@pytest.mark.parametrize(
    ("before", "after", "queries"), [(9, 0, 0), (20, 0, 0), (1, 4, 0), (0, 1, 0), (0, 0, 9)]
)
def test_the_map_is_of_the_patches_and_reaches_the_target(before, after, queries):
    module = Transformer(before, after, queries)
    layer = "last.a"
    model = tb.convert(module, (16, 16, 3))
    pixels = np.random.default_rng(0).random((1, 16, 16, 3), "f")
    grids = Grids(model)
    assert grids.default_layer().name == layer
    assert grids.of(grids.default_layer()) == Grid(4, 4, before)

    outputs = []
    module.get_submodule(layer).register_forward_hook(lambda _, x, y: outputs.append(y))
    score = module(channels_first(pixels))[0, 1]
    patches = slice(before, before + 16)
    activations = outputs[0][0, patches]
    gradients = torch.autograd.grad(score, outputs)[0][0, patches]
    evidence = (activations * gradients.mean(0)).sum(1).relu().view(4, 4).detach()
    assert gradients.abs().min() > 0
    expected = (evidence - evidence.min()) / (evidence.max() - evidence.min()).clamp(min=1e-30)
    assert_close(jp.grad_cam(model, pixels, 1).mask[0], expected, 1e-3)


class ZeroShot(nn.Module):
    def __init__(self):
        super().__init__()
        tower = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        text = tower | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 49}
        vision = tower | {"image_size": 32, "patch_size": 8}
        self.clip = transformers.CLIPModel(
            transformers.CLIPConfig(text_config=text, vision_config=vision)
        )
        self.register_buffer(
            "prompts", torch.randint(1, 49, (3, 9)).index_fill(1, torch.tensor(8), 49)
        )

    def forward(self, x):
        mask = torch.ones_like(self.prompts)
        return self.clip(
            input_ids=self.prompts, attention_mask=mask, pixel_values=x
        ).logits_per_image


@pytest.mark.slow
def test_zero_shot_clip_works_with_every_method():
    module = ZeroShot().eval()
    pixels = np.random.default_rng(0).random((2, 32, 32, 3), "f")
    model = tb.convert(module, (32, 32, 3), 0.45, 0.27)
    assert tb.compare(module, model)
    assert Grids(model).default_layer().name == "clip.vision_model.encoder.layers.1.layer_norm1"
    assert jp.grad_cam(model, pixels).mask.shape == (2, 4, 4)
    for explain in (jp.pixel_mask, jp.meaningful_perturbation):
        losses = explain(model, pixels, steps=10).history["loss"]
        assert (losses[:, -1] < losses[:, 0]).all()
    region = jp.extremal_perturbation(model, pixels, area=0.3)  # its loss has a growing weight
    assert (region.history["reward"][:, -1] > region.history["reward"][:, 0]).all()
    labels = np.asarray(model(pixels)).argmax(1)
    assert jp.robustness(model, pixels, labels, eps=0.5, steps=20).accuracy.tolist() == [0]
    assert jp.fool(model, pixels, (labels + 1) % 3, eps=0.5, confidence=0).success.all()
    patch = jp.train_patch(model, pixels, 1, size=16, steps=30)
    assert patch.history["loss"][-5:].mean() < patch.history["loss"][:5].mean()
    defence = jp.remove_patch(model, jp.try_patch(model, pixels, patch).patched)
    assert_close(defence.logits, model(defence.restored), 1e-4)
