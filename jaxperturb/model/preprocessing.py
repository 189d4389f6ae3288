"""How a photograph is fitted to a model's input."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

Fit = Literal["crop", "squash", "pad"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
Rounding = Literal["even", "down"]


@dataclass(frozen=True)
class Preprocessing:
    """Resize, then cut the model's input out of the centre.

    Attributes:
        size: The (height, width) to resize toward. By default the model's input size.
        fit: "crop" keeps the aspect ratio and covers `size`, "pad" keeps it and stays within
            `size`, and "squash" stretches to `size`.
        interpolation: Pillow's filter.
        crop_rounding: Where a crop starts if the margin is odd: "even" as in torchvision and timm,
            or "down" as in Hugging Face's processors.
        pixel_range: The values of black and white in files of more than 8 bits, such as (0, 4095).
            By default their format's whole range.
    """

    size: tuple[int, int] | None = None
    fit: Fit = "crop"
    interpolation: Interpolation = "bilinear"
    crop_rounding: Rounding = "even"
    pixel_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        choices = {"fit": Fit, "interpolation": Interpolation, "crop_rounding": Rounding}
        for name, kind in choices.items():
            if getattr(self, name) not in get_args(kind):
                raise ValueError(f"{name} is one of {get_args(kind)}, not {getattr(self, name)!r}.")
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
        """Another way of fitting. "squash" and "pad" then keep the whole picture."""
        return (
            self
            if fit is None
            else replace(self, size=self.size if fit == "crop" else None, fit=fit)
        )
