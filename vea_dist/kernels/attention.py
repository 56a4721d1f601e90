"""Fused GPU attention that can scale each attention probability, which torch's kernels cannot.

Each Triton program handles `BLOCK_M` tokens of one head of one image, and iterates over the other
tokens in tiles of `BLOCK_N`. No two programs write to one gradient, so results are deterministic.
"""

# mypy: disallow-untyped-defs=False, disallow-incomplete-defs=False
# Triton reads a kernel's annotations as the types of its arguments.

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

PADDING = 128  # per-token arrays are padded to whole tiles, so that their loads are aligned
LOG2_E = tl.constexpr(1.4426950408889634)
jit_kernel = triton.jit(do_not_specialize=["tokens", "heads"])  # avoids recompiling for each count


@triton.jit
def _load_tile(base, rows, stride, tokens, HEAD_DIM: tl.constexpr):
    return tl.load(
        base + rows[:, None] * stride + tl.arange(0, HEAD_DIM), rows[:, None] < tokens, 0.0
    )


@triton.jit
def _store_tile(base, rows, stride, tokens, values, HEAD_DIM: tl.constexpr):
    tl.store(base + rows[:, None] * stride + tl.arange(0, HEAD_DIM), values, rows[:, None] < tokens)


@triton.jit
def _compute_offsets(tokens, heads, padded, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr):
    """Return the program's token indices, and its offsets in qkv, out, score_scale, logsumexp."""
    head, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    start = image * tokens * heads * HEAD_DIM
    return (
        tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M),
        3 * start + head * HEAD_DIM,
        start + head * HEAD_DIM,
        head.to(tl.int64) * padded * padded,
        (image * heads + head) * padded,
    )


@jit_kernel
def _forward_kernel(
    qkv, score_scale, out, logsumexp, scale,
    tokens, heads, padded, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows, qkv_offset, out_offset, scale_offset, row_offset = _compute_offsets(
        tokens, heads, padded, HEAD_DIM, BLOCK_M
    )
    dim = heads * HEAD_DIM
    q = _load_tile(qkv + qkv_offset, rows, 3 * dim, tokens, HEAD_DIM)
    row_max, row_sum = (
        tl.full([BLOCK_M], -float("inf"), tl.float32),
        tl.zeros([BLOCK_M], tl.float32),
    )
    output = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for start in range(0, tokens, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        k = _load_tile(qkv + qkv_offset + dim, keys, 3 * dim, tokens, HEAD_DIM)
        v = _load_tile(qkv + qkv_offset + 2 * dim, keys, 3 * dim, tokens, HEAD_DIM)
        logits = tl.where(keys < tokens, tl.dot(q, k.T) * (scale * LOG2_E), -float("inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        probs, rescale = tl.exp2(logits - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 1)
        scaled = probs.to(v.dtype)
        if score_scale is not None:
            scaled *= tl.load(score_scale + scale_offset + rows[:, None] * padded + keys)
        output = tl.dot(scaled, v, output * rescale[:, None])
    _store_tile(out + out_offset, rows, dim, tokens, output / row_sum[:, None], HEAD_DIM)
    tl.store(logsumexp + row_offset + rows, row_max + tl.log2(row_sum))


@jit_kernel
def _backward_dq_kernel(
    qkv, score_scale, out, logsumexp, scale, d_out, d_qkv, deltas, gradient_scale,
    tokens, heads, padded, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows, qkv_offset, out_offset, scale_offset, row_offset = _compute_offsets(
        tokens, heads, padded, HEAD_DIM, BLOCK_M
    )
    dim = heads * HEAD_DIM
    q = _load_tile(qkv + qkv_offset, rows, 3 * dim, tokens, HEAD_DIM)
    d_output = _load_tile(d_out + out_offset, rows, dim, tokens, HEAD_DIM)
    # Softmax's backward subtracts sum(probs * d_probs), which equals sum(output * d_output).
    delta = tl.sum(
        d_output.to(tl.float32) * _load_tile(out + out_offset, rows, dim, tokens, HEAD_DIM), 1
    )
    tl.store(deltas + row_offset + rows, delta)
    row_lse = tl.load(logsumexp + row_offset + rows)
    d_q = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for start in range(0, tokens, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        k = _load_tile(qkv + qkv_offset + dim, keys, 3 * dim, tokens, HEAD_DIM)
        v = _load_tile(qkv + qkv_offset + 2 * dim, keys, 3 * dim, tokens, HEAD_DIM)
        # Padded keys are zero and contribute nothing, provided that their probs are finite.
        probs = tl.exp2(tl.minimum(tl.dot(q, k.T) * (scale * LOG2_E) - row_lse[:, None], 0.0))
        d_probs = tl.dot(d_output, v.T)
        if score_scale is not None:
            d_probs *= tl.load(score_scale + scale_offset + rows[:, None] * padded + keys)
        d_q = tl.dot((probs * (d_probs - delta[:, None])).to(k.dtype), k, d_q)
    _store_tile(d_qkv + qkv_offset, rows, 3 * dim, tokens, d_q * (scale * gradient_scale), HEAD_DIM)


@jit_kernel
def _backward_dkdv_kernel(
    qkv, score_scale, out, logsumexp, scale, d_out, d_qkv, deltas, gradient_scale,
    tokens, heads, padded, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows, qkv_offset, out_offset, scale_offset, row_offset = _compute_offsets(
        tokens, heads, padded, HEAD_DIM, BLOCK_M
    )
    dim = heads * HEAD_DIM
    k = _load_tile(qkv + qkv_offset + dim, rows, 3 * dim, tokens, HEAD_DIM)
    v = _load_tile(qkv + qkv_offset + 2 * dim, rows, 3 * dim, tokens, HEAD_DIM)
    d_k, d_v = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32), tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for start in range(0, tokens, BLOCK_N):
        queries = start + tl.arange(0, BLOCK_N)
        q = _load_tile(qkv + qkv_offset, queries, 3 * dim, tokens, HEAD_DIM)
        d_output = _load_tile(d_out + out_offset, queries, dim, tokens, HEAD_DIM)
        row_lse = tl.load(logsumexp + row_offset + queries, queries < tokens, 0.0)
        delta = tl.load(deltas + row_offset + queries, queries < tokens, 0.0)
        probs = tl.exp2(tl.dot(k, q.T) * (scale * LOG2_E) - row_lse)
        scaled, d_probs = probs.to(q.dtype), tl.dot(v, d_output.T)
        if score_scale is not None:
            factor = tl.load(score_scale + scale_offset + queries * padded + rows[:, None])
            scaled, d_probs = scaled * factor, d_probs * factor
        d_v = tl.dot(scaled, d_output, d_v)
        d_k = tl.dot((probs * (d_probs - delta)).to(q.dtype), q, d_k)
    _store_tile(
        d_qkv + qkv_offset + dim, rows, 3 * dim, tokens, d_k * (scale * gradient_scale), HEAD_DIM
    )
    _store_tile(d_qkv + qkv_offset + 2 * dim, rows, 3 * dim, tokens, d_v, HEAD_DIM)


def _pad_length(tokens: int) -> int:
    return tokens + -tokens % PADDING


def _launch_kernel(kernel: Any, qkv: Tensor, *arguments: object) -> None:
    batch_size, tokens, _, heads, head_dim = qkv.shape
    block_m, block_n = 64, 64 if head_dim <= 64 else 32  # on an H100, larger tiles are slower
    with torch.cuda.device_of(qkv):
        kernel[-(-tokens // block_m), heads, batch_size](
            qkv, *arguments, tokens, heads, _pad_length(tokens), head_dim, block_m, block_n,
            num_warps=4, num_stages=3, enable_fp_fusion=True,  # Triton warns if it is unset
        )  # fmt: skip


class FlashAttentionFunction(torch.autograd.Function):
    """Self-attention with scaled probabilities.

    Args:
        qkv: Queries, keys and values, shape (B, tokens, 3, heads, head_dim).
        scale: Multiplies the attention logits.
        score_scale: Multiplies the attention probabilities, shape (heads, tokens, tokens).
        gradient_scale: Multiplies the gradient through the attention probabilities.

    Returns:
        The heads' outputs, shape (B, tokens, heads * head_dim).
    """

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, scale: float, score_scale: Tensor | None, gradient_scale: float
    ) -> Tensor:
        batch_size, tokens, _, heads, head_dim = qkv.shape
        if score_scale is not None:
            score_scale = F.pad(score_scale, (0, _pad_length(tokens) - tokens) * 2)
        out = qkv.new_empty(batch_size, tokens, heads * head_dim)
        logsumexp = qkv.new_empty(batch_size, heads, _pad_length(tokens), dtype=torch.float32)
        tensors = qkv.contiguous(), score_scale, out, logsumexp
        _launch_kernel(_forward_kernel, *tensors, scale)
        ctx.save_for_backward(*tensors)
        ctx.scale, ctx.gradient_scale = scale, gradient_scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None, None]:
        qkv, *_, logsumexp = tensors = ctx.saved_tensors
        d_qkv, deltas = torch.empty_like(qkv), torch.empty_like(logsumexp)
        arguments = ctx.scale, d_out.contiguous(), d_qkv, deltas, ctx.gradient_scale
        _launch_kernel(_backward_dq_kernel, *tensors, *arguments)
        _launch_kernel(_backward_dkdv_kernel, *tensors, *arguments)
        return d_qkv, None, None, None
