"""The linear layers, and the private oneDNN operators that they call, against plain torch."""

import gc

import pytest
import torch
from support.models import (
    assert_relative_error,
    compute_logits_and_gradient,
)
from torch import nn

from vea_dist.kernels.linear import LinearPatchEmbed, linear
from vea_dist.runtime.policy import ExecutionPolicy

CPU = torch.device("cpu")


class OneDnnPolicy(ExecutionPolicy):
    """Selects oneDNN, which supports float32 on any x86 processor."""

    use_onednn_linear = True


class PackedWeightPolicy(OneDnnPolicy):
    use_packed_weights = True


def count_calls(profile, operator):
    return sum(event.name == f"mkldnn::{operator}" for event in profile.function_events)


def count_packed_tensors():
    gc.collect()
    return sum(type(value) is torch.Tensor and value.is_mkldnn for value in gc.get_objects())


@pytest.mark.hardware
@pytest.mark.parametrize("precision", ["32", "bf16"])
@pytest.mark.parametrize("policy_class", [OneDnnPolicy, PackedWeightPolicy])
def test_onednn_linear_matches_torch(policy_class, precision):
    if not torch.backends.mkl.is_available():
        pytest.skip("needs an x86 build of torch")
    if precision == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("needs a processor on which oneDNN supports bf16")
    torch.manual_seed(0)
    policy, layer = policy_class(CPU, precision), nn.Linear(512, 520).requires_grad_(False)
    x = torch.randn(2, 512, 3).mT
    expected = compute_logits_and_gradient(lambda x: layer(x).sum(1), x)
    layer.to(policy.matmul_dtype)
    with torch.autograd.profiler.profile() as profile:
        actual = compute_logits_and_gradient(
            lambda x: linear(x, layer.weight, layer.bias, policy).float().sum(1), x
        )
    assert_relative_error(actual, expected, 1e-5 if precision == "32" else 0.02)
    assert count_calls(profile, "_linear_pointwise") == 2  # forward and backward
    assert count_calls(profile, "_reorder_linear_weight") == 2 * policy.use_packed_weights


@pytest.mark.hardware
@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs an x86 build of torch")
def test_a_weight_is_packed_once_and_freed_with_its_parameter():
    initial_count, weight = count_packed_tensors(), nn.Parameter(torch.randn(512, 512), False)
    with torch.autograd.profiler.profile() as profile:
        for _ in range(3):
            linear(torch.randn(2, 512), weight, None, PackedWeightPolicy(CPU, "32"))
    assert count_calls(profile, "_reorder_linear_weight") == 2  # the matrix and its transpose
    assert count_packed_tensors() == initial_count + 2
    del weight
    assert count_packed_tensors() == initial_count


def test_linear_patch_embedding_matches_conv2d_with_a_remainder():
    layer, images = nn.Conv2d(3, 5, 4, stride=4).requires_grad_(False), torch.rand(2, 3, 14, 9)
    embedding = LinearPatchEmbed(layer, ExecutionPolicy(CPU, "32"))
    torch.testing.assert_close(embedding(images), layer(images))
