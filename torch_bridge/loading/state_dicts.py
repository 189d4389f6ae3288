"""Finding a network's state dict inside a checkpoint, and loading every entry of it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from jaxperturb.checks import some
from torch_bridge.loading.checkpoints import read_checkpoint

StateDict = dict[str, Tensor]

# Where training scripts put the state dict. Of several sets of weights, these are preferred.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
# Words in the key of weights that were averaged over training.
_AVERAGED = ("ema", "swa", "averag")
# The auxiliary heads of GoogLeNet and Inception, which eval mode never runs.
_TRAINING_ONLY = ("aux1.", "aux2.", "AuxLogits.")
# Keys of tensors that only serve to resume training.
_BOOKKEEPING = re.compile("optim|sched|scaler|rng|random|callback|n_averaged", re.IGNORECASE)
# How many levels of nested dicts are searched for tensors.
_MAX_DEPTH = 4


def state_dict_of(checkpoint: object, path: Path) -> StateDict:
    """Return the state dict that a checkpoint is, or that it holds under one of the usual keys."""
    if isinstance(checkpoint, nn.Module):
        return checkpoint.state_dict()
    if isinstance(checkpoint, Mapping):
        if checkpoint and all(isinstance(value, Tensor) for value in checkpoint.values()):
            return dict(checkpoint)
        for key in _USUAL_KEYS:
            if key in checkpoint:
                return state_dict_of(checkpoint[key], path)
    raise ValueError(f"{path} holds no state dict, at the top or under {', '.join(_USUAL_KEYS)}.")


def _tensors_in(content: object, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor with its name: the keys that lead to it, joined by dots."""
    if isinstance(content, Tensor):
        yield prefix.removesuffix("."), content
    elif isinstance(content, nn.Module):
        yield from _tensors_in(content.state_dict(), prefix, depth)
    elif isinstance(content, Mapping) and depth < _MAX_DEPTH:
        for key, value in content.items():
            yield from _tensors_in(value, f"{prefix}{key}.", depth + 1)


def _preference(prefix: str) -> tuple[bool, bool, int]:
    """A sort key: raw weights before averaged ones, then usual keys, then the least nested."""
    is_averaged = any(word in prefix.lower() for word in _AVERAGED)
    is_unusual = prefix.partition(".")[0] not in ("", *_USUAL_KEYS)
    return is_averaged, is_unusual, prefix.count(".")


def _weight_prefixes(names: Iterable[str], module_keys: set[str]) -> list[str]:
    """Return the prefixes under which the most of the module's keys lie, the likeliest first.

    A prefix is empty or ends in a dot, like "state_dict.module.". If no key matches at all, the
    result is the empty prefix alone.
    """
    matches = Counter[str]()
    for name in names:
        after_dots = [index + 1 for index, letter in enumerate(name) if letter == "."]
        for split in (0, *after_dots):
            if name[split:] in module_keys:
                matches[name[:split]] += 1
    if not matches:
        return [""]
    most = max(matches.values())
    return sorted((prefix for prefix in matches if matches[prefix] == most), key=_preference)


def _choose_prefix(prefixes: Sequence[str], key: str | None, path: Path) -> str:
    """Return the prefix that is the user's `key`, or else the likeliest that has it as a part."""
    if key is None:
        return prefixes[0]
    if f"{key}." in prefixes:
        return f"{key}."
    for prefix in prefixes:
        if f".{key}." in f".{prefix}":
            return prefix
    keys = [prefix.removesuffix(".") for prefix in prefixes]
    raise ValueError(f"{path} has the network's weights under {some(keys)}, not {key!r}.")


def _state_under(prefix: str, tensors: StateDict, prefixes: Sequence[str]) -> StateDict:
    """Return the set of weights under `prefix`, without other sets that are nested inside it."""
    nested = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix) and not name.startswith(nested)
    }


def load_weights(
    module: nn.Module, path: Path, *, key: str | None = None, trust_code: bool = False
) -> list[str]:
    """Load the network's weights from wherever they lie in the file, or from under `key`.

    Returns:
        Notes for the user: one on each other set of weights in the file, and one on any tensors
        that the network does not use.
    """
    tensors = dict(_tensors_in(read_checkpoint(path, trust_code=trust_code)))
    if not tensors:
        raise ValueError(f"{path} holds no state dict.")
    prefixes = _weight_prefixes(tensors, set(module.state_dict()))
    chosen = _choose_prefix(prefixes, key, path)
    states = {prefix: _state_under(prefix, tensors, prefixes) for prefix in prefixes}
    state = states.pop(chosen)
    load_state(module, state, path)

    notes = []
    for prefix, other_state in states.items():
        is_copy = all(
            torch.equal(tensor, state[name])
            for name, tensor in other_state.items()
            if name in state
        )
        if not is_copy:
            notes.append(
                f"{path} holds several sets of weights. Those under {chosen[:-1]!r} are taken. "
                f"For the others, give weights_key= (--weights-key) {prefix[:-1]}."
            )
    # The tensors of a wrapper around the network, such as a normalisation, may matter to the
    # user. Those of an optimiser do not.
    unused = [
        name
        for name in tensors
        if not name.startswith(tuple(prefixes)) and not _BOOKKEEPING.search(name)
    ]
    if unused:
        notes.append(f"{path} also holds {some(unused)}, which the network does not use.")
    return notes


def load_state(module: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    """Load a state dict from the file `path`. A missing, surplus or misshapen entry is an error."""
    expected = module.state_dict()
    misshapen = [
        key for key in state if key in expected and state[key].shape != expected[key].shape
    ]
    if misshapen:
        key = misshapen[-1]
        raise ValueError(
            f"{path} does not fit the network: {key} is {tuple(state[key].shape)} there and "
            f"{tuple(expected[key].shape)} here. Check the model's name, classes and input shape."
        )
    missing, surplus = module.load_state_dict(state, strict=False)
    surplus = [key for key in surplus if not key.startswith(_TRAINING_ONLY)]
    if missing or surplus:
        raise ValueError(
            f"{path} does not fit the network. Missing: {some(missing)}. Surplus: {some(surplus)}."
        )
