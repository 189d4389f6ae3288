"""How a photograph is fitted to a model's input."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

Fit = Literal["crop", "squash", "pad"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
Rounding = Literal["even", "down"]


@dataclass(frozen=True)
class Preprocessing:
    """How `load_images` fits a photograph to a model: it resizes, and then crops the centre.

    Attributes:
        size: The (height, width) to resize toward. None, the default, is the model's input size.
        fit: "crop", the default, keeps the aspect ratio and covers `size`. "pad" keeps the aspect
            ratio and stays within `size`. "squash" stretches the photograph to `size`.
        interpolation: Pillow's resampling filter: "bilinear" (the default), "nearest", "bicubic",
            "lanczos", "box" or "hamming".
        crop_rounding: Where a crop starts if the margin is odd. "even", the default, rounds as
            torchvision and timm do, and "down" as Hugging Face's processors do.
        pixel_range: The values of black and white in files of more than 8 bits, such as (0, 4095).
            None, the default, is the whole range of the file's format.

    Example:
        Resize the shorter side to 10 pixels, and then crop the central 8 × 8:

        >>> import numpy as np
        >>> import jaxperturb as jp
        >>> from PIL import Image
        >>> Image.new("RGB", (30, 20), "red").save("red.png")
        >>> model = jp.Classifier(
        ...     lambda x: 8 * x.mean((1, 2)),
        ...     input_shape=(8, 8, 3),
        ...     preprocessing=jp.Preprocessing(size=(10, 10), interpolation="bicubic"),
        ... )
        >>> np.shape(jp.load_images(["red.png"], model))
        (1, 8, 8, 3)
    """

    size: tuple[int, int] | None = None
    fit: Fit = "crop"
    interpolation: Interpolation = "bilinear"
    crop_rounding: Rounding = "even"
    pixel_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        literals = {"fit": Fit, "interpolation": Interpolation, "crop_rounding": Rounding}
        for name, literal in literals.items():
            choices = get_args(literal)
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is one of {choices}, not {getattr(self, name)!r}.")
        # Lists become tuples, so that a Classifier stays hashable.
        if self.pixel_range is not None:
            if len(self.pixel_range) != 2 or not self.pixel_range[0] < self.pixel_range[1]:
                raise ValueError(
                    f"pixel_range is black and then a higher white, not {self.pixel_range}."
                )
            object.__setattr__(self, "pixel_range", tuple(map(float, self.pixel_range)))
        if self.size is not None:
            height, width = self.size
            object.__setattr__(self, "size", (int(height), int(width)))

    def with_fit(self, fit: Fit | None) -> "Preprocessing":
        """Return a copy with another `fit`. None changes nothing.

        "squash" and "pad" also drop `size`, so that no crop follows and the whole picture is kept.
        """
        if fit is None:
            return self
        return replace(self, size=self.size if fit == "crop" else None, fit=fit)
