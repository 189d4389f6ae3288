"""The smallest model of every family, with random weights under which the input matters."""

import re

import pytest

import torch_bridge as tb
from jaxperturb.model.grids import Grids
from torch_bridge.loading.random_weights import randomize

pytestmark = pytest.mark.float32

SMALL = (64, 96)
# Name, input size, and the layer that Grad-CAM should choose.
FAMILIES = [
    ("torchvision:alexnet", (96, 128), "avgpool"),
    ("torchvision:convnext_tiny", SMALL, "features"),
    ("torchvision:densenet121", SMALL, "features"),
    ("torchvision:efficientnet_b0", SMALL, "features"),
    ("torchvision:efficientnet_v2_s", SMALL, "features"),
    ("torchvision:googlenet", SMALL, "inception5b"),
    ("torchvision:inception_v3", (107, 139), "Mixed_7c"),
    ("torchvision:maxvit_t", None, "blocks.3"),
    ("torchvision:mnasnet0_5", SMALL, "layers"),
    ("torchvision:mobilenet_v2", SMALL, "features"),
    ("torchvision:mobilenet_v3_small", SMALL, "features"),
    ("torchvision:regnet_y_400mf", SMALL, "trunk_output"),
    ("torchvision:resnet18", (67, 93), "layer4"),
    ("torchvision:resnext50_32x4d", SMALL, "layer4"),
    ("torchvision:shufflenet_v2_x0_5", SMALL, "conv5"),
    ("torchvision:squeezenet1_1", SMALL, "classifier.2"),
    ("torchvision:swin_t", SMALL, "permute"),
    ("torchvision:vgg11", SMALL, "avgpool"),
    ("torchvision:vit_b_32", (64, 64), "encoder.layers.encoder_layer_11.ln_1"),
    ("torchvision:wide_resnet50_2", SMALL, "layer4"),
    ("resnetblur18", (*SMALL, 1), "layer4"),
    ("ecaresnet26t", SMALL, "layer4"),
    ("test_vit", (64, 96, 1), "blocks.5.norm1"),
]
# These stages repeat one block, so the rest only add compile time. `benchmarks.coverage` has all.
STAGES_AND_BLOCKS_KEPT = {
    "torchvision:convnext_tiny": (r"features\.[1357]", 2),
    "torchvision:efficientnet_v2_s": (r"features\.[1-6]", 2),
    "torchvision:maxvit_t": (r"blocks\.\d\.layers", 1),
    "torchvision:regnet_y_400mf": (r"trunk_output\.block\d", 2),
    "torchvision:resnext50_32x4d": (r"layer\d", 1),
    "torchvision:swin_t": (r"features\.[1357]", 2),
    "torchvision:wide_resnet50_2": (r"layer\d", 1),
}
SLOW = ("densenet121", "efficientnet_v2_s", "googlenet", "inception_v3", "maxvit_t")
SLOW += ("efficientnet_b0", "swin_t", "vgg11", "wide_resnet50_2", "mnasnet0_5", "ecaresnet26t")


def marked(name, shape, layer):
    return pytest.param(name, shape, layer, marks=pytest.mark.slow if name.endswith(SLOW) else ())


@pytest.mark.parametrize(("name", "shape", "layer"), [marked(*family) for family in FAMILIES])
@pytest.mark.slow
def test_family(name, shape, layer):
    source = tb.load_source(name, pretrained=False, input_shape=shape, classes=7)
    if name in STAGES_AND_BLOCKS_KEPT:
        stages, kept = STAGES_AND_BLOCKS_KEPT[name]
        for path, stage in list(source.module.named_modules()):
            if re.fullmatch(stages, path):
                del stage[kept:]
    randomize(source)
    model = source.classifier()
    parity = tb.compare(source.module, model)
    assert parity, str(parity)
    assert parity.spread > 100 * parity["logits"].tolerance
    assert parity["input gradient"].tolerance <= 0.025
    assert len(parity.layers) > 0.8 * len(model.layers()) > 10
    assert Grids(model).default_layer().name == layer
