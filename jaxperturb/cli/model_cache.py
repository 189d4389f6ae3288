"""Converted models on disk, so that a repeated command does not import PyTorch.

An entry's name is a digest of all that decides it: the request, the contents of the user's files,
the code that builds and converts the network, and the hub's commit. So none can be stale.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from jaxperturb.classifier import Classifier
from jaxperturb.cli.cache import cache_folder
from jaxperturb.io.files import replacing
from jaxperturb.io.fingerprints import fingerprint
from jaxperturb.io.models import load_model, save_model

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


def _hub_file(repository: str) -> tuple[str, str]:
    """One that has been downloaded. Its path tells the commit, which stands for all the files."""
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "model.safetensors", "pytorch_model.bin"):
        if isinstance(try_to_load_from_cache(repository, name), str):
            return repository, name
    raise FileNotFoundError(repository)


def _entry(note: Path, hub_file: tuple[str, str] | None, *, ask: bool) -> Path:
    commit = ""
    if hub_file:
        from huggingface_hub import hf_hub_download

        # As in timm, this asks the hub for its newest commit, or if offline takes the last one.
        commit = Path(hf_hub_download(*hub_file, local_files_only=not ask)).parent.name
    return note.with_name(f"{note.stem}-{commit}.safetensors")


def _make_room(folder: Path) -> None:
    """Keep the entries that were used last."""
    total = 0
    for entry in sorted(folder.glob("*.safetensors"), key=os.path.getmtime, reverse=True):
        if (total := total + entry.stat().st_size) > MODEL_BYTES:
            entry.unlink()


def load_converted(name: str, keywords: Mapping[str, Any], trust_code: bool) -> Classifier:
    """`torch_bridge.load`, through the cache. A file that runs code may depend on any other."""
    folder = None if trust_code else cache_folder("models")
    request = folder and _request(name, keywords)
    note = folder / f"{request}.json" if folder and request else None
    if note:
        with suppress(OSError, ValueError):  # a missing or damaged entry is made anew
            entry = _entry(note, json.loads(note.read_bytes()), ask=True)
            os.utime(entry)
            return load_model(entry)
    import torch_bridge

    source = torch_bridge.load_source(name, trust_code=trust_code, **keywords)
    model = source.classifier()
    if note:
        with suppress(OSError, ValueError, SafetensorError):  # such as a full disk
            hub_file = _hub_file(source.repository) if source.repository else None
            save_model(model, _entry(note, hub_file, ask=False))
            with replacing(note) as path:
                path.write_text(json.dumps(hub_file))
            _make_room(note.parent)
    return model
