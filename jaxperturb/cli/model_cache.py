"""Converted models on disk, so that a repeated command does not import PyTorch.

An entry is a saved model, with a JSON file of metadata beside it. Its name is a digest of the
request, the contents of the user's files, and the code that builds and converts the network. The
metadata holds the commit that was downloaded. So an entry is never used once it is out of date.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from safetensors import SafetensorError

from jaxperturb.cli.cache import cache_folder, make_room, source_files
from jaxperturb.cli.model_options import LoadKeywords
from jaxperturb.io.files import PathLike, write_json
from jaxperturb.io.models import load_model, save_model, with_options
from jaxperturb.model.classifier import Classifier
from jaxperturb.runs.fingerprints import file_checksum, fingerprint

MAX_MODEL_BYTES = 8 * 2**30
# Any other name with a colon is the user's own code, as in package.module:function.
_ZOO_PREFIXES = ("torchvision:", "timm:", "hf-hub:", "hf_hub:")


def _file_digest(path: PathLike | None) -> str | None:
    """Return the SHA-256 of a file, or None if there is no such file."""
    if not path or not Path(path).is_file():
        return None
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _entry_name(name: str, keywords: LoadKeywords) -> str | None:
    """Return the digest of a request, or None if it cannot be cached.

    The user's own function cannot, since its code may be anywhere. Nor can a folder of files.
    """
    is_file = Path(name).is_file()
    is_function = ":" in name and not name.startswith(_ZOO_PREFIXES) and not is_file
    if is_function or Path(name).is_dir():
        return None
    packages = ["jaxperturb", "torch_bridge", "timm", "torchvision"]
    if "/" in name and not is_file:  # a Hugging Face OWNER/NAME
        packages.append("transformers")
    contents = _file_digest(name), _file_digest(keywords.get("weights"))
    return fingerprint(name, keywords, *contents, version("torch"), *map(source_files, packages))


def _downloaded_commit(repository: str | None) -> str | None:
    """Return the commit of a Hugging Face repository's local files. The hub is not asked."""
    if repository is None:
        return None
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "model.safetensors", "pytorch_model.bin"):
        file = try_to_load_from_cache(repository, name)
        if isinstance(file, str):
            return Path(file).parent.name
    return None


def _read_entry(entry: Path) -> tuple[Classifier, Sequence[str]] | None:
    """Return a cached model and its notes, or None if it is missing, damaged or out of date."""
    with suppress(OSError, ValueError, LookupError):
        metadata = json.loads(entry.with_suffix(".json").read_bytes())
        commit = _downloaded_commit(metadata["repository"])
        is_current = commit in (metadata["commit"], None)
        if is_current and file_checksum(entry) == metadata["checksum"]:
            os.utime(entry)  # marks it as used, for `make_room`
            return load_model(entry), metadata["notes"]
    return None


def _write_entry(
    entry: Path, model: Classifier, repository: str | None, notes: Sequence[str]
) -> None:
    """Cache a model. A failure, such as a full disk, is ignored."""
    with suppress(OSError, ValueError, SafetensorError):
        save_model(model, entry)
        metadata = {
            "repository": repository,
            "commit": _downloaded_commit(repository),
            "checksum": file_checksum(entry),
            "notes": notes,
        }
        write_json(entry.with_suffix(".json"), metadata)
        make_room(entry.parent, "*.safetensors", MAX_MODEL_BYTES)


def load_converted(
    name: str, keywords: LoadKeywords, trust_code: bool
) -> tuple[Classifier, Sequence[str]]:
    """Do `torch_bridge.load` through the cache. Return the model, and the notes for the user.

    A file that runs code may depend on any other file, so with `trust_code` nothing is cached.
    """
    folder = None if trust_code else cache_folder("models")
    entry = None
    if folder and (entry_name := _entry_name(name, keywords)):
        entry = folder / f"{entry_name}.safetensors"
    if entry and (cached := _read_entry(entry)):
        return cached
    import torch_bridge
    from torch_bridge.loading.source import NoModuleError

    try:
        source = torch_bridge.load_source(name, trust_code=trust_code, **keywords)
        model, repository, notes = source.classifier(), source.repository, source.notes
    except NoModuleError as checkpoint:
        model, repository, notes = with_options(checkpoint.model, name, keywords), None, ()
    if entry:
        _write_entry(entry, model, repository, notes)
        # A saved model states its head. So must this one, or its traces get other names.
        model = model.with_task(**model.head().keywords())
    return model, notes
