import os
from collections import defaultdict

import cv2
import jax
import numpy as np
import pytest
import torch
from torch import nn

import jaxperturb as jp
import torch_bridge as tb
from jaxperturb.defend.boxes import box_masks
from jaxperturb.defend.inpainter import paint
from jaxperturb.io.images import sample_images
from tests.helpers import assert_close, channels_first, channels_last, recorded_network
from torch_bridge.inpainters.deepfill import DeepFill
from torch_bridge.inpainters.files import read_network
from torch_bridge.inpainters.lama import LaMa

pytestmark = pytest.mark.float32


def test_the_default_fill_is_closer_to_the_truth_than_teleas():
    images = np.rint(sample_images((63, 81, 3), 16) * 255).astype(np.uint8)
    corners = np.random.default_rng(0).integers(-6, 50, (16, 2))
    holes = box_masks(np.hstack([corners, corners + 20]), (63, 81), np)
    ours = np.asarray(jp.fill_holes(np.where(holes[..., None], 0, images), holes))
    pairs = zip(images, holes.astype(np.uint8), strict=True)
    theirs = np.stack([cv2.inpaint(image, hole, 3, cv2.INPAINT_TELEA) for image, hole in pairs])
    truth = images / np.float32(255)
    assert np.square(ours - truth).mean() <= np.square(theirs / 255 - truth).mean()
    np.testing.assert_array_equal(ours[~holes], truth[~holes])


def test_the_default_fill_keeps_a_flat_colour_and_fills_a_whole_image_grey():
    holes = np.ones((2, 9, 5), bool)
    holes[0, 8, 4] = False
    filled = jp.fill_holes(np.full((2, 9, 5, 1), 0.8), holes)
    assert_close(filled, np.broadcast_to(np.reshape([0.8, 0.5], (2, 1, 1, 1)), filled.shape))


@pytest.mark.parametrize(("name", "prefix"), [("deepfill", "netG."), ("big-lama", "generator.")])
@pytest.mark.slow
def test_a_recorded_network_is_reproduced(shared, tmp_path, name, prefix):
    arrays, state = recorded_network(shared, name)
    torch.save({prefix + k: torch.tensor(v) for k, v in state.items()}, tmp_path / "weights.pt")
    images, holes, expected = arrays["images"] / np.float32(255), arrays["holes"], arrays["output"]
    network = tb.load_inpainter(tmp_path / "weights.pt").network(images.shape[1:])
    ours = jax.jit(paint)(network, images, holes)
    assert_close(2 * ours - 1 if name == "deepfill" else ours, expected, 1e-4)
    if name == "deepfill":
        module = read_network(tmp_path / "weights.pt")
        coarse, _ = module.stages(channels_first(images), torch.tensor(holes)[:, None].float())
        assert_close(channels_last(coarse), arrays["coarse"], 1e-4)


@pytest.mark.parametrize("build", [lambda: DeepFill(3, 4), lambda: LaMa(3, 4, 1)])
def test_the_fast_form_fills_an_odd_size_as_pytorch_does(build):
    module, images = build().eval().requires_grad_(False), sample_images((37, 43, 3), 2)
    holes = box_masks(np.array([[30, 35, 37, 43], [2, 3, 9, 8]]), (37, 43), np)
    both = np.pad(
        np.concatenate([images, holes[..., None]], 3), ((0, 0), (0, 3), (0, 5), (0, 0)), "symmetric"
    )
    drawn = channels_last(module(*channels_first(both).split(3, 1)))[:, :37, :43]
    filled = np.asarray(jp.fill_holes(images, holes, tb.load_inpainter(module)))
    assert_close(filled[holes], drawn[holes], 1e-5)
    np.testing.assert_array_equal(filled[~holes], images[~holes])


class Paint(nn.Module):
    def __init__(self):
        super().__init__()
        self.colour = nn.Parameter(torch.tensor([0.0, 0.5, 0.25]).view(1, 3, 1, 1))

    def forward(self, image, hole):
        return image + hole * self.colour


@pytest.mark.slow
def test_any_module_paints_out_what_is_found_and_is_copied(gullible, scenes):
    inpainter = tb.load_inpainter(module := Paint())
    module.colour.data += 0.25
    images = np.concatenate(
        [jp.apply_patch(scenes[:1], np.ones((24, 24, 3)) * [1, 0, 1], (8, 9)), scenes[1:]]
    )
    expected = images.copy()
    expected[0, 8:32, 9:33] = [0, 0.5, 0.25]
    defence = jp.remove_patch(gullible, images, inpainter=inpainter)
    np.testing.assert_array_equal(defence.restored, expected)
    assert_close(defence.logits, gullible(expected))


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def assert_same_weights(found, module):
    assert type(found) is type(module)
    torch.testing.assert_close(found.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_a_lightning_checkpoint_is_read_without_running_its_code(tmp_path):
    module, trap = LaMa(3, 4, 2), tmp_path / "made by the file"
    state = prefixed("generator.", module) | {"discriminator.model0.0.weight": torch.ones(1)}
    extras = {"callbacks": {RunsCode: RunsCode(trap)}, "hyper": defaultdict(dict, a={1, 2})}
    (tmp_path / "models").mkdir()
    torch.save({"state_dict": state, **extras}, tmp_path / "models/best.ckpt")
    config = tmp_path / "config.yaml"
    config.write_text("generator:\n  ngf: 4\n  n_blocks: 2\n  ratio: ${generator.x}\n")
    for path in (tmp_path, config, tmp_path / "models/best.ckpt"):
        assert_same_weights(read_network(path), module)
    assert not trap.exists()
    config.write_text("generator: {add_out_act: tanh}")
    with pytest.raises(ValueError, match="add_out_act = 'tanh'"):
        read_network(tmp_path / "models/best.ckpt")


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchscript_needs_trust_whatever_it_is_called(tmp_path):
    module = LaMa(3, 4, 1).eval()
    traced = torch.jit.trace(module, (torch.ones(1, 3, 16, 16), torch.ones(1, 1, 16, 16)))
    for name in ("big-lama.pt", "best.ckpt"):
        traced.save(tmp_path / name)
        with pytest.raises(ValueError, match="trust_code"):
            read_network(tmp_path / name)
    assert_same_weights(read_network(tmp_path / "big-lama.pt", trust_code=True), module)


def test_deepfills_latest_checkpoint_is_found_beside_its_config(tmp_path):
    (tmp_path / "config.yaml").write_text("netG: {input_dim: 3, ngf: 4}")
    for name in ("gen_00005000.pt", "gen_00430000.pt"):
        torch.save((module := DeepFill(3, 4)).state_dict(), tmp_path / name)
    assert_same_weights(read_network(tmp_path / "config.yaml"), module)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("fine_generator.pmconv9.conv.bias"), "Missing: fine_generator.pm"),
        (lambda state: state.update(extra=torch.ones(1)), "Surplus: extra"),
        (lambda state: state.pop("coarse_generator.conv1.conv.weight"), "does not hold one"),
    ],
)
def test_missing_or_surplus_keys_are_an_error(tmp_path, change, message):
    change(state := DeepFill(3, 4).state_dict())
    torch.save(state, tmp_path / "torch_model.p")
    with pytest.raises(ValueError, match=message):
        tb.load_inpainter(tmp_path)
