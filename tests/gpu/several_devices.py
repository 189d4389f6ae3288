"""Run with four CPU devices, as a card each. It fails unless they agree with one device."""

import jax
import numpy as np

import jaxperturb as jp
import torch_bridge as tb
from benchmarks.gpu.emulation import as_gpu
from jaxperturb.runtime import compilation
from tests.helpers import assert_close, tiny_module

IMAGES = np.random.default_rng(0).integers(0, 256, (150, 20, 24, 3), np.uint8)
EPS = np.random.default_rng(1).choice([0, 0.01, 0.3, 3], len(IMAGES))
CALLS = {
    "grad_cam": lambda model: jp.grad_cam(model, IMAGES[:128]).saliency,
    "pixel_mask": lambda model: jp.pixel_mask(model, IMAGES[:64], steps=8, lr=1e-3).mask,
    "scores": lambda model: jp.score_maps(model, IMAGES[:8], IMAGES[:8, ..., 0], steps=2).insertion,
    "pgd": lambda model: jp.pgd(model, IMAGES, eps=EPS, norm="l2", steps=6, restarts=2).adversarial,
}
# In these, the devices share one image's samples, or some have no image.
UNEVEN_CALLS = {
    "samples": lambda model: jp.pixel_mask(model, IMAGES[:1], steps=2, noise_samples=32).mask,
    "few": lambda model: jp.pgd(model, IMAGES[:3], eps=0.3, norm="l2", steps=3).adversarial,
    "odd": lambda model: jp.pixel_mask(model, IMAGES[:41], steps=2, lr=1e-3).mask,
}


def main():
    sharded, moves, waves = compilation._sharded, [], []

    def noting_moves(parts, mesh):
        waves.append(len(parts))
        for part, device in zip(parts, mesh.devices, strict=False):
            arrays = [leaf for leaf in jax.tree.leaves(part) if isinstance(leaf, jax.Array)]
            moves.extend(array.shape for array in arrays if array.devices() != {device})
        return sharded(parts, mesh)

    compilation._sharded = noting_moves
    model, last = tb.convert(tiny_module(), (20, 24, 3)), jax.devices()[-1]
    for name, call in (CALLS | UNEVEN_CALLS).items():
        with jax.default_device(last):
            assert {weight.device for weight in jax.tree.leaves(model.frozen())} == {last}
            alone = call(model)
        assert not waves
        assert_close(call(model), alone, 2e-3 if name == "samples" else 1e-4)
        assert waves, name
        assert name in UNEVEN_CALLS or (max(waves), moves) == (4, []), (name, waves, moves)
        waves.clear()


if __name__ == "__main__":
    with as_gpu(largest_chunk=8):
        main()
