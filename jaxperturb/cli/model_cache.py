"""Converted models on disk, so that a repeated command does not import PyTorch.

An entry's name is a digest of all that decides it: the request, the contents of the user's files,
the code that builds and converts the network, and the downloaded commit. So none can be stale.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from jaxperturb.cli.cache import cache_folder
from jaxperturb.io.files import write_json
from jaxperturb.io.fingerprints import file_checksum, fingerprint
from jaxperturb.io.models import load_model, save_model
from jaxperturb.model.classifier import Classifier

MODEL_BYTES = 8 * 2**30


def _code(package: str) -> list[tuple[str, int, int]]:
    """A version would miss the edits in a checkout."""
    spec = find_spec(package)
    roots = (spec and spec.submodule_search_locations) or ()
    files = sorted(str(file) for root in roots for file in Path(root).rglob("*.py"))
    return [(file, (stat := os.stat(file)).st_size, stat.st_mtime_ns) for file in files]


def _contents(path: Any) -> str | None:
    if not (path and Path(path).is_file()):
        return None
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _request(name: str, keywords: Mapping[str, Any]) -> str | None:
    """None for a function, whose code may be anywhere, and for a folder of files."""
    is_local = ":" in name and not re.match("torchvision:|timm:|hf[-_]hub:", name)
    if Path(name).is_dir() or (is_local and not Path(name).is_file()):
        return None
    packages = ["jaxperturb", "torch_bridge", "timm", "torchvision"]
    packages += ["transformers"] * ("/" in name and not Path(name).is_file())
    files = map(_contents, (name, keywords.get("weights")))
    return fingerprint(name, keywords, *files, version("torch"), *map(_code, packages))


def _commit(repository: str | None) -> str | None:
    """That of the files which have been downloaded. The hub itself is not asked."""
    if repository is None:
        return None
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "model.safetensors", "pytorch_model.bin"):
        if isinstance(file := try_to_load_from_cache(repository, name), str):
            return Path(file).parent.name
    return None


def _make_room(folder: Path) -> None:
    """Keep the entries that were used last."""
    total = 0
    for entry in sorted(folder.glob("*.safetensors"), key=os.path.getmtime, reverse=True):
        if (total := total + entry.stat().st_size) > MODEL_BYTES:
            entry.unlink()


def _from_cache(note_file: Path) -> tuple[Classifier, Sequence[str]] | None:
    """None for an entry that is missing, damaged or out of date."""
    entry = note_file.with_suffix(".safetensors")
    with suppress(OSError, ValueError, LookupError):
        note = json.loads(note_file.read_bytes())
        is_current = _commit(note["repository"]) in (note["commit"], None)
        if is_current and file_checksum(entry) == note["checksum"]:
            os.utime(entry)
            return load_model(entry), note["notes"]
    return None


def load_converted(
    name: str, keywords: Mapping[str, Any], trust_code: bool
) -> tuple[Classifier, Sequence[str]]:
    """`torch_bridge.load` through the cache, and the notes on it.

    A file that runs code may depend on any other, so it is never cached.
    """
    folder = None if trust_code else cache_folder("models")
    request = folder and _request(name, keywords)
    note_file = folder / f"{request}.json" if folder and request else None
    if note_file and (cached := _from_cache(note_file)):
        return cached
    import torch_bridge

    source = torch_bridge.load_source(name, trust_code=trust_code, **keywords)
    model = source.classifier()
    if note_file:
        with suppress(OSError, ValueError, SafetensorError):  # such as a full disk
            save_model(model, entry := note_file.with_suffix(".safetensors"))
            origin = {"repository": source.repository, "commit": _commit(source.repository)}
            write_json(
                note_file, origin | {"checksum": file_checksum(entry), "notes": source.notes}
            )
            _make_room(note_file.parent)
    return model, source.notes
