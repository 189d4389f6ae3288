"""Hugging Face models get the same input from `load_images` as from their own processors."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.io.images import sample_photograph
from tests.helpers import assert_close

pytestmark = pytest.mark.float32


def save_network(folder, processor, **settings):
    """Save a tiny network with this processor, and return the network."""
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], **settings)
    network = transformers.ResNetForImageClassification(config).eval()
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return network


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 45}, "crop_size": 32}),
        (
            "EfficientNet",
            {"size": {"height": 40, "width": 48}, "rescale_offset": True, "resample": 2},
        ),
        ("Levit", {"size": {"shortest_edge": 56}, "crop_size": 56}),
        ("PoolFormer", {"size": {"shortest_edge": 40}, "crop_size": 40, "crop_pct": 0.75}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("ViT", {"size": 32, "rescale_factor": 1.0, "do_normalize": False}),
    ],
)
@pytest.mark.slow
def test_the_logits_are_those_behind_the_models_own_processor(tmp_path, family, settings):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    network = save_network(tmp_path, processor, num_labels=4)
    picture = tmp_path / "wide.png"
    Image.open(sample_photograph()).crop((0, 100, 512, 431)).save(picture)
    model = tb.load(tmp_path)
    expected = network(**processor(Image.open(picture), return_tensors="pt")).logits.detach()
    assert_close(model.apply(jp.load_images(picture, model)), expected, 2e-3)


def test_a_pipeline_that_cannot_be_matched_is_refused(tmp_path, monkeypatch):
    processor = transformers.ViTImageProcessor(size=32)
    save_network(tmp_path, processor)
    original_call = type(processor).__call__

    def upside_down(self, *arguments, **keywords):
        return {"pixel_values": original_call(self, *arguments, **keywords)["pixel_values"].flip(2)}

    monkeypatch.setattr(type(processor), "__call__", upside_down)
    with pytest.raises(tb.ConversionError, match=r"own preprocessing.*levels of 255 away"):
        tb.load(tmp_path)


def test_the_configuration_tells_a_multi_label_head(tmp_path):
    processor = transformers.ViTImageProcessor(size=32)
    network = save_network(
        tmp_path, processor, num_labels=3, problem_type="multi_label_classification"
    )
    model = tb.load(tmp_path)
    grey = np.full((1, 32, 32, 3), 0.5, np.float32)
    expected = network(torch.zeros(1, 3, 32, 32)).logits.sigmoid().detach()
    assert_close(model.head().values(model.apply(grey)), expected)
