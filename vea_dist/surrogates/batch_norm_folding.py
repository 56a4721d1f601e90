"""Folds batch norms into the neighbouring convolution, which removes a pass over the activations.

LayerNorm's affine part is not folded. torch's kernel is no faster without it, and the activations
that it scales down would double the error of int8.
"""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from timm import layers
from timm.models import resnet, visformer
from torch import nn
from torchvision import models

from vea_dist.kernels.convolution import is_dense_unpadded_conv
from vea_dist.models.library_layers import is_patched
from vea_dist.surrogates.layer_types import TRANSFORMERS_RESNET, LayerType, get_entry

RESNET_PAIRS = ("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3")
# The paths of pairs of layers, of which the second alone reads the output of the first.
CONSECUTIVE_LAYERS: dict[LayerType, tuple[tuple[str, str], ...]] = {
    **dict.fromkeys((resnet.ResNet, resnet.BasicBlock, resnet.Bottleneck), RESNET_PAIRS),
    **dict.fromkeys(
        (models.ResNet, models.resnet.BasicBlock, models.resnet.Bottleneck), RESNET_PAIRS
    ),
    **dict.fromkeys(
        (f"{TRANSFORMERS_RESNET}ConvLayer", f"{TRANSFORMERS_RESNET}ShortCut"),
        (("convolution", "normalization"),),
    ),
    layers.PatchEmbed: (("proj", "norm"),),
    visformer.Block: (("norm1", "attn.qkv"), ("norm2", "mlp.conv1")),
}


def has_foldable_batch_norms(model: nn.Module) -> bool:
    return any(_find_pairs(model)) and not is_patched(model)


def fold_batch_norms(model: nn.Module) -> None:
    """Fold the batch norms of `model`, a private copy in evaluation mode, in place."""
    for parent, conv_path, norm_path, is_norm_first in _find_pairs(model):
        conv, norm = copy.copy(parent.get_submodule(conv_path)), parent.get_submodule(norm_path)
        conv._parameters = _fold_parameters(conv, norm, is_norm_first)
        parent.set_submodule(conv_path, conv)
        parent.set_submodule(norm_path, nn.Identity())


def _find_pairs(model: nn.Module) -> Iterator[tuple[nn.Module, str, str, bool]]:
    """Yield a parent, the paths of its convolution and its norm, and whether the norm is first."""
    for parent in list(model.modules()):
        pairs = get_entry(CONSECUTIVE_LAYERS, parent) or ()
        if type(parent) is nn.Sequential:
            pairs = tuple(pairwise(parent._modules))  # `named_children` omits repeated layers
        for paths in pairs:
            try:
                first, second = map(parent.get_submodule, paths)
            except AttributeError:
                continue
            if type(first) is nn.Conv2d and _is_frozen_batch_norm(second):
                yield parent, *paths, False
            elif _is_frozen_batch_norm(first) and _is_unpadded_conv(second):
                yield parent, paths[1], paths[0], True


def _is_unpadded_conv(layer: nn.Module) -> bool:
    """Padding would not get the shift of a preceding norm."""
    return type(layer) is nn.Conv2d and is_dense_unpadded_conv(layer)


def _is_frozen_batch_norm(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.BatchNorm2d and layer.bias is not None and layer.running_var is not None
    )


def _fold_parameters(conv: Any, norm: Any, is_norm_first: bool) -> dict[str, Any]:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = norm.bias - scale * norm.running_mean
    weight, bias = conv.weight.to(scale), 0 if conv.bias is None else conv.bias
    if is_norm_first:
        weight, bias = weight * scale[:, None, None], bias + weight.sum((2, 3)) @ shift
    else:
        weight, bias = weight * scale[:, None, None, None], bias * scale + shift
    return {"weight": nn.Parameter(weight, False), "bias": nn.Parameter(bias, False)}
