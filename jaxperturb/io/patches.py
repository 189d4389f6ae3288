"""A patch as a PNG: its mask is the alpha channel, and its target a text chunk."""

import json
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from PIL import Image, PngImagePlugin

from jaxperturb.attack.patch import Patch
from jaxperturb.io.files import PathLike, replacing
from jaxperturb.io.images import to_picture

_TARGET = "jaxperturb target"
_TRAINED_ON = "jaxperturb trained on"


def patch_picture(patch: Patch) -> Image.Image:
    if patch.pixels.ndim != 3 or patch.pixels.shape[2] not in (1, 3):
        raise ValueError(f"A PNG holds one patch of 1 or 3 channels, not {patch.pixels.shape}.")
    picture = to_picture(np.asarray(patch.pixels))
    picture.putalpha(to_picture(np.asarray(patch.mask)))
    return picture


def save_patch(patch: Patch, path: PathLike, trained_on: Collection[int | None] = ()) -> None:
    """Write one patch as a PNG, which `load_patch` reads back exactly, without its history.

    `trained_on` holds the CRC-32 of each file that it was trained on, for the `patch` command.
    """
    picture, note = patch_picture(patch), PngImagePlugin.PngInfo()
    note.add_text(_TARGET, json.dumps(np.asarray(patch.target).tolist()))
    if checksums := sorted(own for own in trained_on if own is not None):
        note.add_text(_TRAINED_ON, json.dumps(checksums))
    with replacing(path) as temporary:
        picture.save(temporary, "PNG", pnginfo=note)


def training_images(path: PathLike) -> set[int | None]:
    """The checksums that `save_patch` was given."""
    with Image.open(path, formats=["PNG"]) as file:
        return set(json.loads(file.info.get(_TRAINED_ON, "[]")))


def load_patch(path: PathLike, target: Any = None) -> Patch:
    """Read a PNG as a patch. One that `save_patch` did not write needs its `target` index."""
    with Image.open(path, formats=["PNG"]) as file:
        if file.mode.startswith("I"):
            raise ValueError(f"{path} has 16 bits a pixel, and a patch has 8.")
        layers = np.asarray(file.convert("LA" if file.mode in ("1", "L", "LA") else "RGBA"))
        stored = file.info.get(_TARGET)
    if target is None and stored is None:
        raise ValueError(f"{path} does not say which class it is for, so give its target.")
    values = layers / np.float32(255)
    label = np.array(json.loads(str(stored)) if target is None else target)
    return jax.device_put(Patch(values[..., :-1], values[..., -1], label, {}))  # type: ignore[arg-type]
