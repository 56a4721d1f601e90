"""The replacements for a ViT block's layers."""

import pytest
import torch
from support.data import create_batch
from support.models import (
    TEST_PARAMS,
    assert_relative_error,
    build_surrogate,
    build_vit,
    compute_logits_and_gradient,
)
from timm.layers import Attention
from torch import nn

from vea_dist.runtime.policy import ExecutionPolicy
from vea_dist.surrogates.gradient_scaling import DetachedStdLayerNorm
from vea_dist.surrogates.vit_layers import Bfloat16LayerNorm, PrunableAttention

CPU = torch.device("cpu")


@pytest.mark.parametrize("compile", [False, True], ids=["pruned", "masked"])
@pytest.mark.parametrize("mask", [[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]])
def test_attention_arguments_match_a_hook_on_the_probabilities(mask, compile):
    torch.manual_seed(0)
    attention, tokens = Attention(16, 4, qkv_bias=True).requires_grad_(False), torch.randn(2, 5, 16)
    head_mask, score_scale = torch.tensor(mask).bool(), torch.rand(4, 5, 5)
    layer = PrunableAttention(attention, ExecutionPolicy(CPU, "32", compile))
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(
        lambda _, __, out: out.detach().lerp(out, 0.4) * score_scale * head_mask[:, None, None]
    )
    arguments = {"head_mask": head_mask, "score_scale": score_scale[:, :2], "gradient_scale": 0.4}
    assert_relative_error(
        compute_logits_and_gradient(
            lambda x: (layer(x, query_count=2, **arguments) + x[:, :2]).sum(1), tokens
        ),
        compute_logits_and_gradient(lambda x: (attention(x) + x)[:, :2].sum(1), tokens),
    )


@pytest.mark.parametrize("wrapper_class", [Bfloat16LayerNorm, DetachedStdLayerNorm])
def test_a_wrapper_exposes_the_attributes_of_its_layer(wrapper_class):
    norm = nn.LayerNorm(4)
    wrapper = wrapper_class(norm)
    assert wrapper.weight is norm.weight
    assert wrapper.normalized_shape == (4,)
    assert not hasattr(wrapper, "missing")


def test_vit_tokens_stay_in_bf16():
    surrogate, recorded = build_surrogate(build_vit(), precision="bf16"), []
    surrogate.variants[None].net.norm.register_forward_pre_hook(
        lambda _, tokens: recorded.append(tokens[0].dtype)
    )
    surrogate(create_batch()[0])
    assert recorded == [torch.bfloat16]


@pytest.mark.parametrize("strategy", [*TEST_PARAMS, "damping"])
def test_layer_norms_run_in_bf16_and_the_original_stays_float32(strategy, monkeypatch):
    model, values = build_vit(), TEST_PARAMS.get(strategy, {"scores": 0.4, "mlp": 0.8})

    def compute_result(precision):
        surrogate = build_surrogate(model, strategy, precision=precision)
        return compute_logits_and_gradient(
            lambda x: surrogate.forward_augmented(x, strategy, values, 0), create_batch()[0]
        )

    exact, norm, recorded = compute_result(32), torch.native_layer_norm, set()

    def record_layer_norm(x, shape, weight, bias, eps, *_):
        recorded.add((x.dtype, weight.dtype, torch.is_autocast_enabled("cpu")))
        return norm(x, shape, weight, bias, eps)

    monkeypatch.setattr(ExecutionPolicy, "autocast_upcasts_layer_norm", True)
    monkeypatch.setattr(torch, "native_layer_norm", record_layer_norm)
    monkeypatch.setattr(torch, "layer_norm", lambda *args: record_layer_norm(*args)[0])
    assert_relative_error(compute_result("bf16"), exact, tolerance=0.1)
    assert recorded == {(torch.bfloat16, torch.bfloat16, False)}
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
