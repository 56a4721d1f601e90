"""Find a model's weights in a checkpoint, without executing anything that it contains."""

import io
import logging
import re
import threading
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import safetensors.torch
import torch
from torch import Tensor, nn

from vea_dist.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

# How a file saved before torch 1.6 begins: pickle protocol 2, then torch's magic number.
LEGACY_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
AUXILIARY_HEAD = re.compile(r"(?:^|\.)aux[^.]*(?=\.)", re.IGNORECASE)
EMA = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
TRAINING_STATE = re.compile(
    r"(?<![a-z])(loss|criterion|metrics?|optim[a-z]*|scheduler|total_ops|total_params)(?![a-z])",
    re.IGNORECASE,
)

Tensors = dict[str, Tensor]

_safe_globals_lock = threading.Lock()  # torch keeps one allowlist for the whole process


class _MappingPlaceholder:
    """Replaces a pickled class or function. torch unpickles items only into plain mappings."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _NumpyPlaceholder:
    """Replaces a pickled NumPy object, whose state is a tuple."""

    def __init__(self, *arguments: object) -> None:
        """Discard the constructor arguments."""

    def __setstate__(self, state: object) -> None:
        """Discard the pickled state."""


class _UnloadedHead(nn.Module):
    """Replaces an auxiliary head that has no weights, so that random ones are never used."""

    def __init__(self, message: str) -> None:
        super().__init__()
        self.message = message

    def forward(self, *inputs: object, **options: object) -> NoReturn:
        raise InputError(self.message)


def load_checkpoint(
    network: nn.Module, checkpoint: bytes, name: str, key_aliases: Mapping[str, str] | None = None
) -> None:
    """Load the one copy of `network`'s weights that `checkpoint` contains.

    Nested containers are flattened to dotted keys. A copy is a key prefix under which every
    parameter and buffer has the right shape and no other layer's weights remain. An exponential
    moving average (EMA) copy takes precedence, as in timm. Other copies must be equal.

    Args:
        network: The model to load the weights into.
        checkpoint: The contents of a safetensors or `torch.save` file.
        name: The model's name, for messages.
        key_aliases: Maps other names under which weights are saved to `network`'s keys.

    Raises:
        InputError: The file is unreadable, or has no copy, or has copies that differ.
    """
    tensors, replaced = _read_tensors(checkpoint, name)
    tensors = {_resolve_alias(key, key_aliases or {}): value for key, value in tensors.items()}
    state = network.state_dict()
    required = {
        key: value
        for key, value in state.items()
        if isinstance(value, Tensor)
        and not key.endswith("num_batches_tracked")
        and not AUXILIARY_HEAD.search(key)
    }
    prefixes = _find_prefixes(tensors, required)
    known_keys = state.keys() | dict(network.named_buffers()).keys()
    copies = {prefix: _select_subtree(tensors, prefix, prefixes) for prefix in prefixes}
    mismatches = {
        prefix: _describe_mismatch(weights, required, known_keys)
        for prefix, weights in copies.items()
    }
    if all(mismatches.values()):
        if any(path.startswith("torch.nn.modules.") for path in replaced):  # a pickled model
            raise _make_read_error(checkpoint, replaced, name)
        raise InputError(f"The checkpoint of {name} {mismatches[prefixes[0]]}")
    copies = {prefix: weights for prefix, weights in copies.items() if not mismatches[prefix]}
    weights = copies[_choose_copy(copies, required, name)]

    loaded = {key: weights[key] for key in state if _has_tensor(weights, key, state[key])}
    state.update(loaded)  # `state` carries the version metadata that some layers require
    network.load_state_dict(state)
    unloaded_heads = {
        key[: match.end()]
        for key in state.keys() - loaded.keys()
        if (match := AUXILIARY_HEAD.search(key)) and not key.endswith("num_batches_tracked")
    }
    for path in unloaded_heads:
        message = f"The checkpoint of {name} has no matching weights for {path}, which it calls."
        network.set_submodule(path, _UnloadedHead(message))
    if ignored := [
        key
        for key, tensor in tensors.items()
        if not key.startswith(tuple(copies)) and _is_layer_weight(key, tensor)
    ]:
        keys = format_truncated_list(ignored)
        logger.warning("%s: ignored checkpoint tensors outside the model: %s.", name, keys)


def _read_tensors(checkpoint: bytes, name: str) -> tuple[Tensors, list[str]]:
    """Return the tensors by dotted key, and the pickled classes and functions that were skipped."""
    replaced: list[str] = []
    try:
        if checkpoint[8:9] == b"{":  # safetensors: a length, then a JSON header
            contents: object = safetensors.torch.load(checkpoint)
        else:
            with _safe_globals_lock:
                if zipfile.is_zipfile(io.BytesIO(checkpoint)):
                    replaced = sorted(
                        torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(checkpoint))
                    )
                contents = _unpickle(checkpoint, replaced)
        tensors = dict(_flatten(contents))
    except Exception as error:  # a file that is not a checkpoint can raise any exception
        raise _make_read_error(checkpoint, replaced, name) from error
    if tensors:
        return tensors, replaced
    if replaced:
        raise _make_read_error(checkpoint, replaced, name)
    raise InputError(f"The checkpoint of {name} contains no tensors.")


def _unpickle(checkpoint: bytes, replaced: list[str]) -> object:
    """Run torch's restricted unpickler, with an inert placeholder for each name in `replaced`."""
    placeholders: list[Any] = [
        (_NumpyPlaceholder if path.startswith("numpy") else _MappingPlaceholder, path)
        for path in replaced
    ]
    with torch.serialization.safe_globals(placeholders):
        return torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)


def _make_read_error(checkpoint: bytes, replaced: list[str], name: str) -> InputError:
    if replaced:
        cause = (
            f"needs code to load ({format_truncated_list(replaced)}), and code in a checkpoint is "
            f"never run. Save the model's state_dict() alone, or use safetensors."
        )
    elif checkpoint.startswith(LEGACY_MAGIC):
        cause = (
            f"is in the legacy format from before torch 1.6, and torch {torch.__version__} cannot "
            f"load it safely. If you trust it, load it with weights_only=False and save its "
            f"state dict again with torch.save."
        )
    else:
        cause = (
            "is damaged, or is neither a safetensors file nor a state dict from torch.save with "
            "the default pickle protocol. TorchScript and exported programs need `module`."
        )
    return InputError(f"The checkpoint of {name} {cause}")


def _flatten(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(path), value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(item, (*path, str(key)))


def _list_component_offsets(key: str) -> list[int]:
    return [0, *(dot.end() for dot in re.finditer(r"\.", key))]


def _resolve_alias(key: str, key_aliases: Mapping[str, str]) -> str:
    """Return `key` with its longest suffix in `key_aliases` replaced."""
    for start in _list_component_offsets(key):
        if key[start:] in key_aliases:
            return key[:start] + key_aliases[key[start:]]
    return key


def _find_prefixes(tensors: Tensors, required: Tensors) -> list[str]:
    """Return the key prefixes under which the most keys of `required` are found."""
    counts = Counter(
        key[:start]
        for key in tensors
        for start in _list_component_offsets(key)
        if key[start:] in required
    )
    max_count = max(counts.values(), default=0)
    return [prefix for prefix, count in counts.items() if count == max_count] or [""]


def _select_subtree(tensors: Tensors, prefix: str, prefixes: list[str]) -> Tensors:
    """Return the tensors under `prefix`, without those of a copy nested inside it."""
    nested = tuple(other for other in prefixes if len(other) > len(prefix))
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix) and not key.startswith(nested)
    }


def _has_tensor(weights: Tensors, key: str, expected: Tensor) -> bool:
    return key in weights and (
        nn.parameter.is_lazy(expected) or weights[key].shape == expected.shape
    )


def _is_layer_weight(key: str, tensor: Tensor) -> bool:
    """Return False for counters, auxiliary heads and the state of losses and optimizers."""
    is_counter = not tensor.is_floating_point() or (tensor.numel() == 1 and "." not in key)
    return not (is_counter or AUXILIARY_HEAD.search(key) or TRAINING_STATE.search(key))


def _describe_mismatch(weights: Tensors, required: Tensors, known_keys: set[str]) -> str | None:
    """Return why `weights` is not a copy of the model's weights, or None if it is one."""
    missing = [key for key in required if key not in weights]
    unexpected = [
        key for key in weights if key not in known_keys and _is_layer_weight(key, weights[key])
    ]
    if missing or unexpected:
        return (
            f"is for another architecture. "
            f"Missing keys: {format_truncated_list(missing) or 'none'}. "
            f"Unexpected keys: {format_truncated_list(unexpected) or 'none'}."
        )
    resized = [key for key in required if not _has_tensor(weights, key, required[key])]
    if not resized:
        return None
    shapes = format_truncated_list(
        [
            f"{key} is {tuple(weights[key].shape)} in the checkpoint and "
            f"{tuple(required[key].shape)} in the model"
            for key in resized
        ]
    )
    # Another class count changes only the first dimension, and no later layer's input width.
    if all(weights[key].shape[1:] == required[key].shape[1:] for key in resized):
        return (
            f"has another class count: {shapes}. Is `classes` set? "
            f"A `module` takes its class count from `arguments`."
        )
    return f"is for another architecture or other `arguments`: {shapes}."


def _choose_copy(copies: dict[str, Tensors], required: Tensors, name: str) -> str:
    """Return the prefix of the EMA copy if there is one, and otherwise of the only distinct one."""
    # An EMA wrapper can hold both copies, as `ema.ema_model` and `ema.online_model`.
    ema_depth = max(len(EMA.findall(prefix)) for prefix in copies)
    chosen, *others = (prefix for prefix in copies if len(EMA.findall(prefix)) == ema_depth)
    for other in others:
        if not all(torch.equal(copies[chosen][key], copies[other][key]) for key in required):
            raise InputError(
                f"The checkpoint of {name} contains different weights under the key prefixes "
                f"{chosen!r} and {other!r}. Save the state dict to evaluate in a file of its own, "
                f"and set `checkpoint` to that file."
            )
    if ema_depth:
        logger.info("%s: loaded the checkpoint's EMA weights, under %r.", name, chosen.rstrip("."))
    return chosen
