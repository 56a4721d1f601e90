"""Translates the ViT blocks of torchvision and transformers into timm's `Block`.

The converters and injection points for timm's ViT then apply to them. Classes of transformers,
an optional dependency, are given by their dotted paths.
"""

from collections.abc import Callable
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torchvision.models import vision_transformer

from vea_dist.models.library_layers import is_patched
from vea_dist.surrogates.layer_types import (
    TRANSFORMERS_DEIT,
    TRANSFORMERS_VIT,
    LayerType,
    get_entry,
    has_type,
)
from vea_dist.surrogates.vit_layers import TranslatedBlock


def _create_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def _create_block(
    head_count: int, qkv: nn.Linear, projection: nn.Linear, **layers: nn.Module
) -> Block:
    """Return a `Block` with these attention projections, and `norm1`, `norm2` and `mlp`."""
    with torch.device("meta"):
        block: Any = Block(projection.in_features, head_count)
    block.attn.qkv, block.attn.proj = qkv, projection
    for name, layer in layers.items():
        setattr(block, name, layer)
    return block


def _translate_torchvision_block(block: Any) -> Block | None:
    attention = block.self_attention
    if type(attention) is not nn.MultiheadAttention:
        return None
    return _create_block(
        attention.num_heads,
        _create_linear(attention.in_proj_weight, attention.in_proj_bias),
        _create_linear(attention.out_proj.weight, attention.out_proj.bias),
        norm1=block.ln_1,
        norm2=block.ln_2,
        mlp=block.mlp,
    )


def _translate_transformers_block(block: Any) -> Block | None:
    attention = block.attention
    if not has_type(
        attention, (f"{TRANSFORMERS_VIT}Attention", f"{TRANSFORMERS_DEIT}Attention")
    ) or any(type(layer) is not nn.Linear for layer in attention.children()):
        return None
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    has_bias = attention.q_proj.bias is not None
    qkv = _create_linear(
        torch.cat([layer.weight for layer in projections]),
        torch.cat([layer.bias for layer in projections]) if has_bias else None,
    )
    return _create_block(
        attention.num_attention_heads,
        qkv,
        attention.o_proj,
        norm1=block.layernorm_before,
        norm2=block.layernorm_after,
        mlp=block.mlp,
    )


# Each function returns the equivalent `Block`, or None if the block's attention was replaced.
BLOCK_TRANSLATORS: dict[LayerType, Callable[[Any], Block | None]] = {
    vision_transformer.EncoderBlock: _translate_torchvision_block,
    f"{TRANSFORMERS_VIT}Layer": _translate_transformers_block,
    f"{TRANSFORMERS_DEIT}Layer": _translate_transformers_block,
}


def find_translatable_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Return the blocks of `model` that have an entry in `BLOCK_TRANSLATORS`, by path."""
    layers = model.named_modules(remove_duplicate=False)
    return {path: layer for path, layer in layers if has_type(layer, BLOCK_TRANSLATORS)}


def translate_blocks(model: nn.Module) -> None:
    """Replace all translatable blocks, or none if any has hooks or custom attention to lose.

    Args:
        model: A private copy of a surrogate, which is modified in place.
    """
    translated = {}
    for path, layer in find_translatable_blocks(model).items():
        translate = get_entry(BLOCK_TRANSLATORS, layer)
        if is_patched(layer) or not translate or (block := translate(layer)) is None:
            return
        translated[path] = TranslatedBlock(block)
    for path, replacement in translated.items():
        model.set_submodule(path, replacement)
