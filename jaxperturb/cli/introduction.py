"""What a command says of its device and its data before it starts."""

from collections.abc import Sequence

from jaxperturb.checks import some
from jaxperturb.cli.terminal import console
from jaxperturb.ops.backend import default_device
from jaxperturb.runtime.devices import devices_beside
from jaxperturb.runtime.threads import usable_cores


def introduce(images: str, label_source: str | None, classes: str) -> None:
    """Print the device, the number of images, where their labels are from, and the classes."""
    device = default_device()
    if device.platform == "cpu":
        where = f"the CPU, with {usable_cores()} core(s)"
    else:
        where = f"{len(devices_beside(device))} × {device.device_kind}"
    labels = f"from {label_source}" if label_source else "none"
    console.print(f"Device: {where}. Images: {images}.")
    console.print(f"Labels: {labels}. Classes: {classes}.")


def class_list(names: Sequence[str], total: int) -> str:
    """Describe the classes that occur among `total`, as in "3 of 10 (cat, dog, ship)"."""
    count = f"{total:,}" if len(names) == total else f"{len(names):,} of {total:,}"
    return f"{count} ({some(names)})"
