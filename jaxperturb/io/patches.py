"""A patch as a PNG: its mask is the alpha channel, and its target a text chunk."""

import json
from collections.abc import Collection

import jax
import numpy as np
from PIL import Image, PngImagePlugin

from jaxperturb.attack.patch import Patch
from jaxperturb.io.files import PathLike, replacing
from jaxperturb.io.images import to_picture
from jaxperturb.types import Labels

# The keys of the PNG's text chunks.
_TARGET = "jaxperturb target"
_TRAINED_ON = "jaxperturb trained on"


def patch_picture(patch: Patch) -> Image.Image:
    """Return one patch as a Pillow image, with its mask as the alpha channel."""
    if patch.pixels.ndim != 3 or patch.pixels.shape[2] not in (1, 3):
        raise ValueError(f"A PNG holds one patch of 1 or 3 channels, not {patch.pixels.shape}.")
    picture = to_picture(np.asarray(patch.pixels))
    picture.putalpha(to_picture(np.asarray(patch.mask)))
    return picture


def save_patch(patch: Patch, path: PathLike, trained_on: Collection[int | None] = ()) -> None:
    """Write one patch as a PNG, which `load_patch` reads back exactly, without its history.

    Args:
        patch: One patch of 1 or 3 channels, as `train_patch` returns it.
        path: The file to write. An earlier file is replaced.
        trained_on: The CRC-32 of each file that the patch was trained on, by default none. A run
            that applies the patch uses them to tell those images from new ones.

    Example:
        >>> import numpy as np
        >>> import jaxperturb as jp
        >>> patch = jp.Patch(np.ones((4, 4, 3)), np.ones((4, 4)), np.array(2), {})
        >>> jp.save_patch(patch, "patch.png")
        >>> int(jp.load_patch("patch.png").target)
        2
    """
    picture = patch_picture(patch)
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(_TARGET, json.dumps(np.asarray(patch.target).tolist()))
    if checksums := sorted(checksum for checksum in trained_on if checksum is not None):
        metadata.add_text(_TRAINED_ON, json.dumps(checksums))
    with replacing(path) as temporary:
        picture.save(temporary, "PNG", pnginfo=metadata)


def training_checksums(path: PathLike) -> set[int | None]:
    """Return the checksums that `save_patch` was given as `trained_on`."""
    with Image.open(path, formats=["PNG"]) as file:
        return set(json.loads(file.info.get(_TRAINED_ON, "[]")))


def load_patch(path: PathLike, target: Labels | None = None) -> Patch:
    """Read an 8-bit PNG as a patch. Its alpha channel, if it has one, is the mask.

    Args:
        path: The PNG file.
        target: The class index, or the label, that the patch aims at. None, the default, takes
            the one that `save_patch` stored, so any other PNG needs it.

    Returns:
        A Patch with (H, W, C) pixels, an (H, W) mask and an empty history.

    Example:
        >>> from PIL import Image
        >>> import jaxperturb as jp
        >>> Image.new("RGB", (4, 4), "red").save("sticker.png")
        >>> patch = jp.load_patch("sticker.png", target=0)
        >>> patch.pixels.shape, patch.mask.shape
        ((4, 4, 3), (4, 4))
    """
    with Image.open(path, formats=["PNG"]) as file:
        if file.mode.startswith("I"):
            raise ValueError(f"{path} has 16 bits a pixel, and a patch has 8.")
        is_grey = file.mode in ("1", "L", "LA")
        values = np.asarray(file.convert("LA" if is_grey else "RGBA")) / np.float32(255)
        stored = file.info.get(_TARGET)
    if target is None and stored is None:
        raise ValueError(f"{path} does not say which class it is for, so give its `target`.")
    label = np.array(json.loads(str(stored)) if target is None else target)
    return jax.device_put(Patch(values[..., :-1], values[..., -1], label, {}))
