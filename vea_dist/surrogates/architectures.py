"""The injection points of each model family: the layers at which an augmentation is applied.

To add a family, add its attention class to `ATTENTION_INJECTORS` and its MLP class to
`MLP_ATTRIBUTES`. If its block is a standard ViT block, add that to `BLOCK_TRANSLATORS` in place of
the attention class. `layer_types` describes the keys.
"""

from collections.abc import Callable
from typing import Any

from timm import layers
from timm.models import beit, cait, convit, eva, swin_transformer, swin_transformer_v2, visformer
from torch import Tensor, nn
from torchvision.models.vision_transformer import MLPBlock

from vea_dist.errors import InputError
from vea_dist.models.library_layers import is_patched
from vea_dist.surrogates.augmentation_base import ModelAugmentation
from vea_dist.surrogates.block_translation import find_translatable_blocks
from vea_dist.surrogates.cnn_gradients import inject_cnn_gradients
from vea_dist.surrogates.layer_types import (
    TRANSFORMERS_DEIT,
    TRANSFORMERS_VIT,
    LayerType,
    get_entry,
)
from vea_dist.surrogates.vit_layers import (
    LayerWrapper,
    PrunableAttention,
    PrunableAttention2d,
    modify_probabilities,
)


class AugmentedLayer(LayerWrapper):
    """A module, not a hook: `torch.compile` would reuse the graph of a variant without the hook."""

    def __init__(self, layer: nn.Module, augmentation: ModelAugmentation) -> None:
        super().__init__(layer)
        self.augmentation = augmentation


class _AugmentedAttention(AugmentedLayer):
    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        token_count = x.shape[1] if x.ndim == 3 else x.shape[2] * x.shape[3]
        shape = self.layer.num_heads, kwargs.get("query_count") or token_count, token_count

        def compute_attention(rows: Tensor) -> Tensor:
            dtype = self.layer.policy.matmul_dtype
            return self.layer(
                rows, **kwargs, **self.augmentation.get_attention_arguments(shape, dtype)
            )

        return self.augmentation.map_passes(compute_attention, x)


class _AugmentedProbabilities(AugmentedLayer):
    def forward(self, x: Tensor) -> Tensor:
        def modify_rows(rows: Tensor) -> Tensor:
            arguments = self.augmentation.get_attention_arguments(x.shape[1:], x.dtype)
            return modify_probabilities(rows, **arguments)

        return self.augmentation.map_passes(modify_rows, x)


class _AugmentedMlp(AugmentedLayer):
    def __init__(self, layer: nn.Module, augmentation: ModelAugmentation, depth: float) -> None:
        super().__init__(layer, augmentation)
        self.depth = depth

    def forward(self, x: Tensor) -> Tensor:
        def transform_rows(rows: Tensor) -> Tensor:
            return self.augmentation.transform_mlp_output(rows, self.depth)

        return self.augmentation.map_passes(transform_rows, self.layer(x))


def _inject_at_attn_drop(attention: Any, augmentation: ModelAugmentation) -> nn.Module:
    attention.attn_drop = _AugmentedProbabilities(attention.attn_drop, augmentation)
    attention.fused_attn = False
    return attention


# Each passes its probabilities, (B, heads, queries, keys), through `attn_drop` unless `fused_attn`.
TIMM_ATTENTION_TYPES = (
    layers.Attention,  # ViT, DeiT, PiT
    visformer.Attention,
    swin_transformer.WindowAttention,
    swin_transformer_v2.WindowAttention,
    beit.Attention,
    eva.EvaAttention,
    cait.TalkingHeadAttn,
    cait.ClassAttn,
    convit.GPSA,
    convit.MHSA,
)
# Each function returns the augmented replacement for an attention layer.
ATTENTION_INJECTORS: dict[LayerType, Callable[[Any, ModelAugmentation], nn.Module]] = {
    **dict.fromkeys((PrunableAttention, PrunableAttention2d), _AugmentedAttention),
    **dict.fromkeys(TIMM_ATTENTION_TYPES, _inject_at_attn_drop),
}
# The attribute under which a block holds each class. Outputs are (B, tokens, C) or (B, C, H, W).
MLP_ATTRIBUTES: dict[LayerType, str] = dict.fromkeys(
    (
        layers.Mlp,
        layers.GluMlp,
        layers.SwiGLU,
        visformer.SpatialMlp,
        MLPBlock,
        f"{TRANSFORMERS_VIT}MLP",
        f"{TRANSFORMERS_DEIT}MLP",
    ),
    "mlp",
)
LAYER_NORM_TYPES = (nn.LayerNorm, layers.LayerNorm)
FAMILY_NAMES = (
    "timm's ViT, DeiT, PiT, Visformer, Swin, BEiT, EVA, CaiT and ConViT, "
    "transformers' ViT and DeiT, and torchvision's ViT"
)


def inject_augmentation(
    model: nn.Module, augmentation: ModelAugmentation, strategy: str, model_name: str
) -> set[str]:
    """Apply `augmentation` at every injection point of `model`, in place.

    Args:
        model: A private copy of a surrogate.
        augmentation: The augmentation.
        strategy: The augmentation's name, for the error message.
        model_name: The surrogate's name, for the error message.

    Returns:
        The kinds of layer that changed, among attention, mlp, layer_norm, residual and relu.

    Raises:
        InputError: If `model` has no injection point for `augmentation`, unless that is optional.
    """
    children = [(parent, *child) for parent in model.modules() for child in parent.named_children()]
    injectors = {layer: get_entry(ATTENTION_INJECTORS, layer) for layer in model.modules()}
    mlps = [layer for _, name, layer in children if name == get_entry(MLP_ATTRIBUTES, layer)]
    # Attention is required for MLP augmentations too: ConvNeXt's MLP has no token dimension.
    is_supported = any(injectors.values()) and bool(mlps or not augmentation.modifies_mlp)
    for layer in model.modules():
        if getattr(layer, "grad_checkpointing", False):  # timm would rerun blocks in backward
            layer.grad_checkpointing = False  # type: ignore[assignment]
    if augmentation.is_optional and not is_supported:
        return inject_cnn_gradients(model, lambda name: augmentation.sampler.params[name])
    if find_translatable_blocks(model):
        raise InputError(
            f"The strategy {strategy} replaces the ViT blocks of {model_name}, but they have "
            f"hooks, patched methods or custom attention. Remove those, or use a baseline method."
        )
    if not is_supported:
        raise InputError(
            f"{model_name} has no injection point for the strategy {strategy}. vea supports "
            f"{FAMILY_NAMES}; vea-plus and the baseline methods support any model."
        )
    applied = set()
    for parent, name, layer in children:
        if augmentation.modifies_attention and (inject := injectors[layer]):
            setattr(parent, name, inject(layer, augmentation))
            applied.add("attention")
        elif augmentation.modifies_mlp and layer in mlps:
            depth = mlps.index(layer) / max(1, len(mlps) - 1)
            setattr(parent, name, _AugmentedMlp(layer, augmentation, depth))
            applied.add("mlp")
        elif type(layer) in LAYER_NORM_TYPES and not is_patched(layer):
            setattr(parent, name, augmentation.convert_layer_norm(layer))  # type: ignore[arg-type]
            applied |= set() if getattr(parent, name) is layer else {"layer_norm"}
    return applied
