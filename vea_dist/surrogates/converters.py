"""Replaces a model's layers with faster or deterministic ones that compute the same function."""

from collections.abc import Callable
from typing import Any, NamedTuple

from timm import layers
from timm.models import pit, visformer
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torchvision.models import vision_transformer

from vea_dist.kernels.convolution import PixelUnshuffleConv2d, convert_to_dense_convolution
from vea_dist.kernels.linear import (
    LinearPatchEmbed,
    OneDnnLinear,
    QuantizableLinear,
    QuantizablePointwiseConv2d,
    uses_int8,
)
from vea_dist.kernels.resample import DeterministicAdaptiveAvgPool2d
from vea_dist.models.library_layers import is_patched
from vea_dist.runtime.policy import ExecutionPolicy
from vea_dist.surrogates.architectures import LAYER_NORM_TYPES, MLP_ATTRIBUTES, TIMM_ATTENTION_TYPES
from vea_dist.surrogates.layer_types import TRANSFORMERS_DEIT, TRANSFORMERS_VIT, LayerType, has_type
from vea_dist.surrogates.vit_layers import (
    STANDARD_VITS,
    Bfloat16LayerNorm,
    PrunableAttention,
    PrunableAttention2d,
)


class LayerConverter(NamedTuple):
    """One layer replacement. Types match exactly, since a subclass may compute something else.

    Attributes:
        layer_types: The types that it replaces.
        is_applicable: Whether it applies to a layer under a policy.
        convert: Returns the replacement for a layer under a policy.
        parent_types: The types of module that may hold the layer. Empty allows any.
    """

    layer_types: tuple[type, ...]
    is_applicable: Callable[[Any, ExecutionPolicy], bool]
    convert: Callable[[Any, ExecutionPolicy], nn.Module]
    parent_types: tuple[LayerType, ...] = ()


# The first converter that matches a layer is used.
CONVERTERS = (
    LayerConverter(
        (layers.Attention,),
        lambda layer, _: PrunableAttention.supports_layer(layer),
        PrunableAttention,
    ),
    LayerConverter(
        (visformer.Attention,),
        lambda layer, _: PrunableAttention2d.supports_layer(layer),
        PrunableAttention2d,
    ),
    LayerConverter(
        LAYER_NORM_TYPES,
        lambda _, policy: policy.autocast_upcasts_layer_norm,
        lambda layer, _: Bfloat16LayerNorm(layer.bfloat16()),
        parent_types=(Block, *STANDARD_VITS),
    ),
    LayerConverter(
        (nn.Linear,),
        lambda layer, policy: uses_int8(layer.weight, policy),
        QuantizableLinear,
        parent_types=(*MLP_ATTRIBUTES, *TIMM_ATTENTION_TYPES),
    ),
    LayerConverter((nn.Linear,), lambda _, policy: policy.use_onednn_linear, OneDnnLinear),
    LayerConverter(
        (nn.Conv2d,),
        lambda layer, policy: (
            uses_int8(layer.weight, policy) and QuantizablePointwiseConv2d.supports_layer(layer)
        ),
        QuantizablePointwiseConv2d,
        parent_types=(visformer.SpatialMlp,),
    ),
    LayerConverter(
        (nn.Conv2d,),
        lambda layer, _: LinearPatchEmbed.supports_layer(layer),
        LinearPatchEmbed,
        parent_types=(
            layers.PatchEmbed,
            vision_transformer.VisionTransformer,
            f"{TRANSFORMERS_VIT}PatchEmbeddings",
            f"{TRANSFORMERS_DEIT}PatchEmbeddings",
        ),
    ),
    LayerConverter(
        (nn.Conv2d,),
        lambda layer, _: PixelUnshuffleConv2d.supports_layer(layer),
        lambda layer, _: PixelUnshuffleConv2d(layer),
        parent_types=(pit.ConvEmbedding,),
    ),
    LayerConverter(
        (nn.Conv2d,),
        lambda layer, policy: policy.use_dense_convolution and layer.groups > 1,
        lambda layer, _: convert_to_dense_convolution(layer),
        parent_types=(pit.Pooling, visformer.SpatialMlp),
    ),
    LayerConverter(
        (nn.AdaptiveAvgPool2d,),
        lambda layer, _: layer.output_size not in (1, (1, 1)),
        lambda layer, _: DeterministicAdaptiveAvgPool2d(layer),
    ),
)


def convert_layers(model: nn.Module, policy: ExecutionPolicy) -> None:
    """Apply `CONVERTERS` to `model` in place, unless it has hooks or patched methods to lose."""
    if policy.rewrite and not is_patched(model):
        _convert_children(model, policy)


def is_int8_layer(layer: nn.Module) -> bool:
    """Return whether `layer`, of a converted model, computes its gradients in int8."""
    if isinstance(layer, PrunableAttention):
        return any(uses_int8(each.weight, layer.policy) for each in (layer.qkv, layer.proj))
    return isinstance(layer, QuantizableLinear | QuantizablePointwiseConv2d)


def add_batch_norm_workaround(model: nn.Module, policy: ExecutionPolicy) -> None:
    """Hook the batch norms of a private copy, if `policy.needs_batch_norm_workaround`."""
    if policy.needs_batch_norm_workaround:
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm):
                layer.register_forward_hook(_make_gradient_contiguous)


def _convert_children(parent: nn.Module, policy: ExecutionPolicy) -> None:
    for name, layer in parent.named_children():
        for layer_types, is_applicable, convert, parent_types in CONVERTERS:
            matches_parent = not parent_types or has_type(parent, parent_types)
            if type(layer) in layer_types and matches_parent and is_applicable(layer, policy):
                setattr(parent, name, convert(layer, policy))
                break
        else:
            if type(layer) in TIMM_ATTENTION_TYPES:
                layer.fused_attn = policy.use_fused_attention  # type: ignore[assignment]
            _convert_children(layer, policy)


def _make_gradient_contiguous(norm: nn.Module, inputs: object, output: Tensor) -> None:
    if output.requires_grad and len(output) == 1:
        # The gradient is None below a layer without a derivative, such as a quantised one.
        output.register_hook(
            lambda gradient: gradient if gradient is None else gradient.contiguous()
        )
