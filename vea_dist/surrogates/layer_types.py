"""Matches a layer against tables of classes, without importing optional libraries.

A key is a class, or its dotted path if the library is optional. Classes match exactly, since a
subclass may compute something else.
"""

from collections.abc import Container, Mapping

from torch import nn

type LayerType = type | str

# The common prefixes of the dotted paths of each family's classes.
TRANSFORMERS_VIT = "transformers.models.vit.modeling_vit.ViT"
TRANSFORMERS_DEIT = "transformers.models.deit.modeling_deit.DeiT"
TRANSFORMERS_RESNET = "transformers.models.resnet.modeling_resnet.ResNet"


def get_entry[Entry](table: Mapping[LayerType, Entry], layer: nn.Module) -> Entry | None:
    """Return the entry of `table` for the class of `layer`, or None if it has none."""
    return table.get(type(layer)) or table.get(_get_class_path(layer))


def has_type(layer: nn.Module, types: Container[LayerType]) -> bool:
    """Return whether the class of `layer` is in `types`."""
    return type(layer) in types or _get_class_path(layer) in types


def _get_class_path(layer: nn.Module) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"
