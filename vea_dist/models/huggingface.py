"""Loads an image classifier of Hugging Face transformers, from the hub or a directory.

transformers is optional, so each function imports it. Code in a repository is never run.
"""

import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from torch import nn

from vea_dist.errors import InputError, format_truncated_list, is_caused_by
from vea_dist.models.image_processor import measure_preprocessing
from vea_dist.options.model import ModelSpec

TRANSFORMERS = "transformers:"


def validate_transformers_name(architecture: str) -> None:
    """Raise `InputError` if the extra or the directory for `architecture` is missing."""
    if importlib.util.find_spec("transformers") is None:
        raise InputError(
            f"{architecture} needs the extra `transformers`: pip install 'vea-dist[transformers]'."
        )
    source = _get_source(architecture)
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and not os.path.exists(source)
    if not is_hub_id and not Path(source, "config.json").is_file():
        raise InputError(
            f"{architecture} names neither a hub id nor a directory with a config.json, "
            f"as save_pretrained writes it."
        )


def build_transformers_network(
    architecture: str, spec: ModelSpec, download: bool
) -> tuple[nn.Module, dict[str, Any]]:
    """Build the classifier in float32.

    Args:
        architecture: `transformers:ID` or `transformers:DIRECTORY`.
        spec: Its `arguments` override the entries of config.json.
        download: Whether to load the repository's weights. Otherwise they are random.

    Returns:
        The network, and the `Classifier` arguments that its configuration and processor call for.

    Raises:
        InputError: If the repository is not a complete classifier, or needs its own code.
    """
    from transformers import AutoModelForImageClassification

    config = _load_config(architecture, spec)
    preprocessing = _load_preprocessing(architecture, spec, config)
    if download:
        try:
            net = _load_pretrained_network(architecture, config)
        except UnpicklingError as error:
            raise InputError(
                f"The weights file of {architecture} is damaged or needs code to load, which is "
                f"never run. Save the model with save_pretrained, which writes safetensors."
            ) from error
        return net, preprocessing | {"class_names": _get_class_names(config)}
    if spec.classes:
        config.num_labels = spec.classes
    net = AutoModelForImageClassification.from_config(
        config, dtype=torch.float32, attn_implementation=None, trust_remote_code=False
    )
    return net, preprocessing


def get_saved_key_aliases(net: Any) -> dict[str, str]:
    """Map the keys that `save_pretrained` writes to the keys of `net.state_dict()`."""
    from transformers.core_model_loading import revert_weight_conversion

    state = net.state_dict()
    keys = {id(tensor): key for key, tensor in state.items()}
    saved = revert_weight_conversion(net, dict(state))
    return {alias: keys[id(tensor)] for alias, tensor in saved.items() if id(tensor) in keys}


def _get_source(architecture: str) -> str:
    return os.path.expanduser(architecture.removeprefix(TRANSFORMERS))


def _load_config(architecture: str, spec: ModelSpec) -> Any:
    import transformers

    source = _get_source(architecture)
    entries, _ = transformers.PreTrainedConfig.get_config_dict(source)
    # For a known model_type, transformers would substitute its own class without an error.
    if {"AutoConfig", "AutoModelForImageClassification"} & entries.get("auto_map", {}).keys():
        raise InputError(
            f"{architecture} needs its repository's own code (auto_map in config.json), which is "
            f"never run. If you trust that code, load the model in a function and set `module`."
        )
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(
            f"{architecture} has the model_type {config.model_type!r}, for which transformers has "
            f"no image classifier."
        )
    if unknown := [key for key in spec.arguments if not hasattr(config, key)]:
        raise InputError(
            f"The `arguments` of {architecture} must be attributes of {type(config).__name__}, "
            f"which has no {format_truncated_list(unknown)}."
        )
    if spec.channels and hasattr(config, "num_channels"):
        config.num_channels = spec.channels
    outputs = {"return_dict": True, "output_hidden_states": False, "output_attentions": False}
    config.update(outputs | spec.arguments)
    return config


def _load_preprocessing(architecture: str, spec: ModelSpec, config: Any) -> dict[str, Any]:
    from transformers import AutoImageProcessor

    channel_count = 1 if getattr(config, "num_channels", 3) == 1 else 3
    try:
        processor = AutoImageProcessor.from_pretrained(
            _get_source(architecture), trust_remote_code=False
        )
    except OSError as error:
        if is_caused_by(error, LocalEntryNotFoundError):  # the hub is unreachable
            raise
        if missing := [key for key in ("size", "mean", "std") if getattr(spec, key) is None]:
            raise InputError(
                f"{architecture} has no readable preprocessor_config.json. Save its image "
                f"processor there, or set {', '.join(missing)} in its entry under `models`."
            ) from error
        return {"channels": channel_count}
    with torch.device("cpu"):  # the caller may build on the meta device
        preprocessing = measure_preprocessing(processor, channel_count, architecture)
    size = getattr(config, "image_size", None)
    if size and ("size" not in preprocessing or "image_size" in spec.arguments):
        preprocessing["size"] = (size, size) if isinstance(size, int) else tuple(size[-2:])
    return preprocessing | {"channels": channel_count}


def _load_pretrained_network(architecture: str, config: Any) -> nn.Module:
    from transformers import AutoModelForImageClassification

    # For a repository without safetensors, transformers would ask the hub to open a pull request.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    with _hide_loading_progress():
        net, report = AutoModelForImageClassification.from_pretrained(
            _get_source(architecture),
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            use_kernels=False,  # kernels are code from the hub,
            attn_implementation=None,  # and config.json could name one here
            ignore_mismatched_sizes=True,  # reported below, with their shapes
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{architecture} has no weights for {format_truncated_list(missing)}, which would be "
            f"random. Use a repository that was trained for classification, or set `checkpoint`."
        )
    if mismatched := [
        f"{key} is {tuple(stored)} in the weights and {tuple(expected)} in the model"
        for key, stored, expected in sorted(report["mismatched_keys"])
    ]:
        raise InputError(
            f"The weights of {architecture} do not match its config.json, `arguments` or "
            f"`channels`: {format_truncated_list(mismatched)}."
        )
    return net


@contextmanager
def _hide_loading_progress() -> Iterator[None]:
    from transformers.utils.logging import set_tqdm_hook

    previous_hook = set_tqdm_hook(
        lambda create_bar, arguments, options: create_bar(*arguments, **options | {"disable": True})
    )
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)


def _get_class_names(config: Any) -> list[str] | None:
    labels = config.id2label or {}
    names = [str(labels.get(index, f"LABEL_{index}")) for index in range(len(labels))]
    # A single logit stands for two classes, so one name does not cover them.
    has_names = len(names) > 1 and not all(re.fullmatch(r"LABEL_\d+", name) for name in names)
    return names if has_names else None
