"""Replacements for the layers of a standard ViT block, which skip unused computation."""

from typing import Any

import torch
import torch.nn.functional as F
from timm import layers
from timm.models import visformer
from timm.models.deit import VisionTransformerDistilled
from timm.models.pit import PoolingVisionTransformer
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torchvision.models import vision_transformer

from vea_dist.kernels.custom_backward import scale_gradient
from vea_dist.kernels.linear import quantizable_linear, uses_int8
from vea_dist.runtime.policy import ExecutionPolicy
from vea_dist.surrogates.layer_types import (
    TRANSFORMERS_DEIT,
    TRANSFORMERS_VIT,
    LayerType,
    get_entry,
)

STANDARD_VITS = (VisionTransformer, VisionTransformerDistilled, PoolingVisionTransformer)
# The number of leading tokens that the head reads, in classifiers with `TranslatedBlock`s.
PREFIX_TOKEN_COUNTS: dict[LayerType, int] = {
    vision_transformer.VisionTransformer: 1,
    f"{TRANSFORMERS_VIT}ForImageClassification": 1,
    f"{TRANSFORMERS_DEIT}ForImageClassification": 1,
    f"{TRANSFORMERS_DEIT}ForImageClassificationWithTeacher": 2,
}
FLASH_HEAD_DIMS = (32, 64, 128)


def modify_probabilities(
    probabilities: Tensor,
    head_mask: Tensor | None = None,
    score_scale: Tensor | None = None,
    gradient_scale: float = 1.0,
) -> Tensor:
    """Apply `PrunableAttention`'s arguments to `probabilities`, shape (B, heads, queries, keys)."""
    if head_mask is not None:
        probabilities = probabilities * head_mask.to(probabilities)[:, None, None]
    if score_scale is not None:
        probabilities = probabilities * score_scale
    return scale_gradient(probabilities, gradient_scale)


class PrunableAttention(nn.Module):
    """timm's `Attention`, which does not compute masked heads or unused queries.

    Args:
        attention: The layer to replace. Its projections are shared.
        policy: Selects the kernels.
    """

    def __init__(
        self, attention: layers.Attention | visformer.Attention, policy: ExecutionPolicy
    ) -> None:
        super().__init__()
        self.qkv, self.proj, self.policy = attention.qkv, attention.proj, policy
        self.num_heads, self.scale = attention.num_heads, attention.scale

    @staticmethod
    def supports_layer(attention: nn.Module) -> bool:
        extras = [getattr(attention, name, None) for name in ("q_norm", "k_norm", "norm", "gate")]
        is_linear = type(attention.qkv) is type(attention.proj) is nn.Linear
        return is_linear and all(extra is None or type(extra) is nn.Identity for extra in extras)

    def forward(
        self,
        x: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        query_count: int | None = None,
        head_mask: Tensor | None = None,
        score_scale: Tensor | None = None,
        gradient_scale: float = 1.0,
    ) -> Tensor:
        """Compute self-attention.

        Args:
            x: The tokens, shape (B, tokens, C).
            attn_mask: Part of timm's signature. Must be None.
            is_causal: Part of timm's signature. Must be False.
            query_count: The number of leading tokens to compute an output for. None means all.
            head_mask: A boolean CPU tensor, shape (heads,). Heads that are False output zero.
            score_scale: Multiplies the attention probabilities, shape (heads, queries, tokens).
            gradient_scale: Multiplies the gradient through the attention probabilities.

        Returns:
            The outputs, shape (B, queries, C).
        """
        if attn_mask is not None or is_causal:
            raise NotImplementedError("PrunableAttention does not support attn_mask or is_causal.")
        policy, heads = self.policy, self.num_heads
        qkv_weight: Tensor = self.qkv.weight
        output_weight: Tensor = self.proj.weight
        bias: Tensor | None = self.qkv.bias
        # Pruned weights would be compiled or quantised again for each mask.
        if head_mask is not None and not (policy.compile or uses_int8(qkv_weight, policy)):
            index, head_mask = head_mask.nonzero()[:, 0].to(x.device, non_blocking=True), None
            if len(index) == 0:
                zero_output = torch.zeros_like(x[:, :query_count])
                return zero_output if self.proj.bias is None else zero_output + self.proj.bias
            if len(index) < heads:
                qkv_weight = qkv_weight.unflatten(0, (3, heads, -1)).index_select(1, index)
                output_weight = output_weight.unflatten(1, (heads, -1)).index_select(1, index)
                qkv_weight, output_weight = qkv_weight.flatten(0, 2), output_weight.flatten(1)
                bias = None if bias is None else bias.view(3, heads, -1)[:, index].flatten()
                score_scale = None if score_scale is None else score_scale[index]
                heads = len(index)

        qkv = quantizable_linear(x, qkv_weight, bias, policy).unflatten(-1, (3, heads, -1))
        if policy.use_flash_attention and query_count is None and qkv.shape[-1] in FLASH_HEAD_DIMS:
            # Imported here because only GPU builds of torch include Triton.
            from vea_dist.kernels.attention import FlashAttentionFunction

            output = FlashAttentionFunction.apply(qkv, self.scale, score_scale, gradient_scale)
            return quantizable_linear(output, output_weight, self.proj.bias, policy)

        # Unbinding before the transpose stacks the gradient in the layout of `qkv`.
        q, k, v = (projection.transpose(1, 2) for projection in qkv.unbind(2))
        # Scaling the gradients of q and k equals scaling that of the probabilities, and is cheaper.
        q, k = (scale_gradient(tensor, gradient_scale) for tensor in (q[:, :, :query_count], k))
        if policy.use_fused_attention and score_scale is None:
            output = F.scaled_dot_product_attention(q, k, v, scale=self.scale)
        else:
            probabilities = ((q * self.scale) @ k.contiguous().mT).softmax(-1, dtype=q.dtype)
            output = modify_probabilities(probabilities, None, score_scale) @ v
        # Masking a head's output equals masking its probabilities.
        output = modify_probabilities(output, head_mask).transpose(1, 2).flatten(2)
        return quantizable_linear(output, output_weight, self.proj.bias, policy)


class PrunableAttention2d(PrunableAttention):
    """Visformer's attention, whose input and output are feature maps, shape (B, C, H, W)."""

    @staticmethod
    def supports_layer(attention: nn.Module) -> bool:
        return type(attention.qkv) is type(attention.proj) is nn.Conv2d

    def forward(self, x: Tensor, **arguments: Any) -> Tensor:  # type: ignore[override]
        return super().forward(x.flatten(2).mT, **arguments).mT.unflatten(2, x.shape[2:])


class LayerWrapper(nn.Module):
    """Base class of modules that replace `layer`. Its attributes remain readable."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer: Any = layer

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("layer"), name)


class Bfloat16LayerNorm(LayerWrapper):
    """Runs a bf16 LayerNorm outside autocast, which would cast its input to float32."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return self.layer(x.bfloat16())


class TranslatedBlock(LayerWrapper):
    """A `Block` in another library's ViT. It ignores transformers' mask, which hides no token."""

    def forward(self, x: Tensor, *arguments: object, **options: object) -> Tensor:
        return self.layer(x)


class PrefixTokenBlock(LayerWrapper):
    """A `Block` that updates only the first `prefix_count` of its tokens, shape (B, tokens, C)."""

    def __init__(self, block: Block, prefix_count: int) -> None:
        super().__init__(block)
        self.prefix_count = prefix_count

    def forward(self, x: Tensor) -> Tensor:
        block, count = self.layer, self.prefix_count
        prefix = x[:, :count] + block.ls1(block.attn(block.norm1(x), query_count=count))
        prefix = prefix + block.ls2(block.mlp(block.norm2(prefix)))
        return torch.cat([prefix, x[:, count:]], dim=1)


def prune_last_block_tokens(net: Any) -> None:
    """Replace the last block with a `PrefixTokenBlock`, if the head reads only prefix tokens."""
    if token_count := get_entry(PREFIX_TOKEN_COUNTS, net):
        for wrapper in [layer for layer in net.modules() if type(layer) is TranslatedBlock][-1:]:
            wrapper.layer = _prune_block_tokens(wrapper.layer, token_count)
    if type(net) not in STANDARD_VITS or net.global_pool != "token":
        return
    blocks: Any
    if type(net) is PoolingVisionTransformer:
        blocks, prefix_count = net.transformers[-1].blocks, net.cls_token.shape[1]
    else:
        blocks, prefix_count = net.blocks, net.num_prefix_tokens
    blocks[-1] = _prune_block_tokens(blocks[-1], prefix_count)


def _prune_block_tokens(block: nn.Module, prefix_count: int) -> nn.Module:
    if type(block) is Block and type(block.attn) is PrunableAttention:
        return PrefixTokenBlock(block, prefix_count)
    return block
