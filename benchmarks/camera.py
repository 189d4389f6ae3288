"""What a camera does to a patch: it changes its size and angle, blurs it, and compresses it."""

import io

import cv2
import numpy as np
from PIL import Image

import jaxperturb as jp
from jaxperturb.io.images import to_picture

MAX_ANGLE = 30
SCALES = 0.8, 1.25
# The standard deviation of the lens's blur, in pixels, is drawn from this range for each image.
BLURS = 0.5, 1.2
JPEG_QUALITY = 85


def as_jpeg(images: np.ndarray, quality: int) -> np.ndarray:
    """Return the uint8 images that are read back after saving these as JPEG files."""

    def saved(image: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        to_picture(image).save(file, "JPEG", quality=quality)
        return np.asarray(Image.open(file))

    return np.stack([saved(image) for image in images])


def through_lens(images: np.ndarray, blurs: tuple[float, float] = BLURS) -> np.ndarray:
    """Blur and compress whole images, and return them as uint8."""
    sigmas = np.random.default_rng(0).uniform(*blurs, len(images))
    blurred = [cv2.GaussianBlur(x, (0, 0), sigma) for x, sigma in zip(images, sigmas, strict=True)]
    return as_jpeg(np.stack(blurred).clip(0, 1), JPEG_QUALITY)


def photographed(
    model: jp.Classifier, images: np.ndarray, patch: jp.Patch
) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 images with the patch as a camera might show it, and the patch's boxes."""
    trial = jp.try_patch(model, images, patch, max_angle=MAX_ANGLE, scales=SCALES)
    return through_lens(np.asarray(trial.patched)), np.asarray(trial.box)
