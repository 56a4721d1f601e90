"""Gradient scaling changes the backward pass alone."""

from functools import partial

import pytest
import torch
from support.data import create_batch
from support.models import (
    FAMILIES,
    assert_relative_error,
    build_surrogate,
    build_timm_model,
    build_vit,
    compute_logits_and_gradient,
)
from torch import nn

PARAMS = {"scores": 0.4, "mlp": 0.8}


def detach_standard_deviation(norm, inputs, output):
    variance, mean = torch.var_mean(inputs[0], -1, keepdim=True, correction=0)
    return (inputs[0] - mean) / (variance.detach() + norm.eps).sqrt() * norm.weight + norm.bias


@pytest.mark.parametrize("name", FAMILIES)
def test_gradient_scaling_matches_a_reference_with_hooks(name):
    model, images = build_timm_model(name)
    surrogate = build_surrogate(model, "damping")
    forward = partial(surrogate.forward_augmented, strategy="damping", values=PARAMS)
    actual = compute_logits_and_gradient(forward, images)
    bf16_logits, bf16_gradient = compute_logits_and_gradient(
        lambda x: build_surrogate(model, "damping", precision="bf16").forward_augmented(
            x, "damping", PARAMS
        ),
        images,
    )
    for path, layer in model.named_modules():
        if path.endswith(".attn"):
            layer.fused_attn = False
            layer.attn_drop.register_forward_hook(lambda _, __, out: out.detach().lerp(out, 0.4))
        elif path.endswith(".mlp"):
            layer.register_forward_hook(lambda _, __, out: out.detach().lerp(out, 0.8))
        elif isinstance(layer, nn.LayerNorm):
            layer.register_forward_hook(detach_standard_deviation)
    expected = compute_logits_and_gradient(model, images)
    assert_relative_error(actual, expected)
    assert_relative_error([bf16_logits, bf16_gradient], expected, tolerance=0.2)


def test_gradient_scaling_keeps_a_layer_norm_hook():
    model, images = build_vit(), create_batch()[0]
    model.net.norm.register_forward_hook(lambda module, inputs, tokens: -tokens)
    surrogate = build_surrogate(model, "damping")
    assert_relative_error(
        [surrogate.forward_augmented(images, "damping", {"scores": 1, "mlp": 1}, 0)],
        [model(images)],
    )
