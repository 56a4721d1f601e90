"""Build a frozen `Classifier` from a model name or a `ModelSpec`."""

from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean
from typing import Any
from urllib.error import URLError

import timm
import torch
import torchvision
from huggingface_hub import constants as hub_constants
from huggingface_hub.errors import LocalEntryNotFoundError
from torch import nn

from vea_dist.errors import InputError, format_suggestion, is_caused_by
from vea_dist.image_size import Size, get_height_width, normalize_size
from vea_dist.import_path import resolve_import_path
from vea_dist.models.checkpoints import load_checkpoint
from vea_dist.models.classifier import (
    Classifier,
    create_channel_buffer,
    set_evaluation_mode,
    wrap_model,
)
from vea_dist.models.huggingface import (
    TRANSFORMERS,
    build_transformers_network,
    get_saved_key_aliases,
    validate_transformers_name,
)
from vea_dist.options.model import ModelSpec

# In seconds. Mirrors may ask for more, on which the Hub's HTTP client overflows when it reconnects.
MAX_HUB_TIMEOUT = 2**31 // 1000 - 1
TORCHVISION = "torchvision:"
TIMM_REPOSITORY_PREFIXES = ("hf-hub:", "local-dir:")

# A network, and the `Classifier` arguments that its metadata calls for.
BuiltNetwork = tuple[nn.Module, dict[str, Any]]


def load_model(name: str, pretrained: bool = True) -> Classifier:
    """Load a published classifier.

    Args:
        name: A timm name, an `hf-hub:` id, `torchvision:NAME`, `transformers:ID` or
            `transformers:DIRECTORY`.
        pretrained: False gives random weights.

    Returns:
        A frozen model in evaluation mode that takes images in [0, 1].
    """
    return build_model(name, ModelSpec(pretrained=pretrained))


def build_model(name: str, spec: ModelSpec, checkpoint: bytes | None = None) -> Classifier:
    """Build the model that `spec` describes.

    Args:
        name: The model's name, and its architecture if `spec` gives none.
        spec: The architecture or module, and its preprocessing.
        checkpoint: The contents of the file `spec.checkpoint`.

    Returns:
        A frozen model in evaluation mode that takes images in [0, 1]. For `spec.instance`, a
        wrapper that shares the module and leaves its mode and `requires_grad` flags unchanged.
    """
    validate_model_name(name, spec)
    if spec.instance is not None:
        return _wrap_instance(name, spec)
    architecture = spec.architecture or name
    download = spec.pretrained and checkpoint is None
    key_aliases = None
    hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT)
    try:
        if spec.module:
            net, preprocessing = _build_imported_network(spec.module, spec)
        elif architecture.startswith(TRANSFORMERS):
            net, preprocessing = build_transformers_network(architecture, spec, download)
            key_aliases = None if checkpoint is None else get_saved_key_aliases(net)
        elif architecture.startswith(TORCHVISION):
            net, preprocessing = _build_torchvision_network(architecture, spec, download)
        else:
            net, preprocessing = _build_timm_network(architecture, spec, download)
    except InputError:
        raise
    except Exception as error:  # model hubs and users' constructors can raise any exception
        hint = " On a machine without a network, run `vea fetch` elsewhere first."
        is_offline = is_caused_by(error, LocalEntryNotFoundError, URLError, ConnectionError)
        offline_hint = hint if is_offline and not spec.module else ""
        raise InputError(f"Cannot load the model {name}: {error}{offline_hint}") from error
    if checkpoint is not None:
        load_checkpoint(net, checkpoint, name, key_aliases)
    overrides: dict[str, Any] = {"mean": spec.mean, "std": spec.std, "channels": spec.channels}
    overrides["size"] = spec.size and get_height_width(spec.size)
    preprocessing |= {key: value for key, value in overrides.items() if value is not None}
    preprocessing |= {
        "class_offset": spec.class_offset,
        "output": spec.output,
        "logit_count": spec.classes,
    }
    if class_names := preprocessing.get("class_names"):
        preprocessing["class_names"] = class_names[spec.class_offset :]
    model = Classifier(net, name=name, **preprocessing)
    return set_evaluation_mode(model).requires_grad_(False)


def get_input_size(name: str, spec: ModelSpec) -> Size | None:
    """Return the model's input size, or None if it states none. No weights are loaded."""
    if spec.size or spec.module:
        return spec.input_size
    # Some of torchvision's constructors read tensors, which the meta device does not allow.
    with torch.device("cpu" if (spec.architecture or name).startswith(TORCHVISION) else "meta"):
        size = build_model(name, replace(spec, pretrained=False)).size
    return size and normalize_size(size)


def validate_model_name(name: str, spec: ModelSpec, custom_names: Iterable[str] = ()) -> None:
    """Raise `InputError` for an unknown architecture, without loading anything.

    Args:
        name: The model's name, and its architecture if `spec` gives none.
        spec: The model's description.
        custom_names: User-defined model names, to suggest for a misspelt one.
    """
    if spec.instance is not None:
        if not isinstance(spec.instance, nn.Module):
            raise InputError(
                f"{name} must be a torch.nn.Module, not {type(spec.instance).__name__}."
            )
        return
    architecture = spec.architecture or name
    if spec.module or architecture.startswith(TIMM_REPOSITORY_PREFIXES):
        return
    if architecture.startswith(TRANSFORMERS):
        validate_transformers_name(architecture)
        return
    if architecture.startswith(TORCHVISION):
        known = [
            TORCHVISION + model for model in torchvision.models.list_models(torchvision.models)
        ]
        if architecture.partition(".")[0] in known:
            return
    elif (timm.is_model_pretrained if "." in architecture else timm.is_model)(architecture):
        return
    else:
        known = timm.list_models() + timm.list_pretrained()
    raise InputError(
        f"Unknown model {architecture!r}.{format_suggestion(architecture, [*known, *custom_names])}"
    )


def _wrap_instance(name: str, spec: ModelSpec) -> Classifier:
    """Wrap `spec.instance`. A `Classifier` keeps the settings that `spec` does not give."""
    model = wrap_model(spec.instance, name)
    model._buffers = dict(model._buffers)  # a shallow copy shares the dictionary of mean and std
    model.name, model.size = name, get_height_width(spec.size) if spec.size else model.size
    model.channels = spec.channels or model.channels
    if spec.class_offset not in (0, model.class_offset):
        model.class_offset, model.class_names = spec.class_offset, None
    model.logit_count = spec.classes or model.logit_count
    model.output = model.output if spec.output is None else spec.output
    for key, values in {"mean": spec.mean, "std": spec.std}.items():
        if values is not None:
            setattr(model, key, create_channel_buffer(values, model.mean.device))
    return model


def _build_timm_network(architecture: str, spec: ModelSpec, download: bool) -> BuiltNetwork:
    # Given a class count, timm would swap the trained head for a random one.
    head: dict[str, Any] = {"num_classes": spec.classes} if spec.classes and not download else {}
    arguments: dict[str, Any] = (
        head | ({"in_chans": spec.channels} if spec.channels else {}) | spec.arguments
    )
    try:
        net = timm.create_model(architecture, pretrained=download, **arguments)
    except KeyError as error:
        if error.args != ("architecture",) or not architecture.startswith(TIMM_REPOSITORY_PREFIXES):
            raise
        raise InputError(
            f"{architecture} is not a timm model: its config.json has no `architecture`. "
            f"Use {TRANSFORMERS}{architecture.partition(':')[2]} for a model of transformers."
        ) from error
    config = timm.data.resolve_model_data_config(net)
    channels = arguments.get("in_chans", config["input_size"][0])
    if channels == 1:  # timm's metadata stays that of the RGB weights
        config |= {key: fmean(config[key]) for key in ("mean", "std")}
    return net, {
        "size": get_height_width(arguments.get("img_size") or config["input_size"][1:]),
        "channels": channels,
        "interpolation": "bicubic" if config["interpolation"] == "bicubic" else "bilinear",
        "mean": config["mean"],
        "std": config["std"],
        "class_names": _get_timm_class_names(net) if download else None,
    }


def _get_timm_class_names(net: Any) -> list[str] | None:
    """Return the repository's own names, or ImageNet's for the weights that timm publishes."""
    config = getattr(net, "pretrained_cfg", {})
    if names := config.get("label_names"):
        descriptions = config.get("label_descriptions") or {}
        return [descriptions.get(name, name) for name in names]
    is_published = (config.get("hf_hub_id") or "").startswith("timm/")
    if is_published and (subset := timm.data.infer_imagenet_subset(net)):
        return list(timm.data.ImageNetInfo(subset).label_descriptions())
    return None


def _build_torchvision_network(architecture: str, spec: ModelSpec, download: bool) -> BuiltNetwork:
    name, _, tag = architecture.removeprefix(TORCHVISION).partition(".")
    weights = torchvision.models.get_model_weights(name)[tag.upper() or "DEFAULT"]
    arguments = {} if download else _get_published_arguments(name, weights.meta, spec.pretrained)
    if spec.classes:
        arguments["num_classes"] = spec.classes
    arguments |= spec.arguments
    net = torchvision.models.get_model(name, weights=weights if download else None, **arguments)
    transform = weights.transforms()
    side = arguments.get("image_size", transform.crop_size[0])
    return net, {
        "size": (side, side),
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
        "class_names": list(weights.meta["categories"]) if download else None,
    }


def _get_published_arguments(name: str, meta: dict[str, Any], pretrained: bool) -> dict[str, Any]:
    """Return the constructor arguments that torchvision sets only when it is given weights."""
    if name in ("inception_v3", "googlenet"):
        return {"transform_input": True, "init_weights": not pretrained}
    if name.startswith("vit_"):
        return {"image_size": meta["min_size"][0]}
    if name.startswith("maxvit_"):
        return {"input_size": meta["min_size"]}
    return {}


def _build_imported_network(path: str, spec: ModelSpec) -> BuiltNetwork:
    net = resolve_import_path(path)(**spec.arguments)
    if not isinstance(net, nn.Module):
        raise InputError(f"{path} returned {type(net).__name__}, not a torch.nn.Module.")
    return net, {}
