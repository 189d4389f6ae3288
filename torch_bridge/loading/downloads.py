"""Fetching published weights: from the cache if possible, and with a clear error if not at all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar
from unittest.mock import patch

Loaded = TypeVar("Loaded")


@contextmanager
def downloading(name: str, origin: str) -> Iterator[None]:
    """Turn any failure inside the block into an OSError that says what the user can do."""
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"Cannot get the weights of {name} from {origin} ({type(error).__name__}: {reason}). "
            "Check the name and the connection, or fetch the file elsewhere and pass it with "
            "weights= (--weights)."
        ) from error


def cached_first(load: Callable[[], Loaded]) -> Loaded:
    """Call `load` with the Hugging Face hub offline, and again online only if that fails.

    A model that has been downloaded before then needs no network.
    """
    with suppress(Exception), patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return load()
    return load()
