"""A model with converted layers computes the same logits and gradient as the original."""

import warnings

import pytest
import timm
import torch
import torchvision
from support.data import create_batch
from support.models import (
    assert_relative_error,
    build_cnn,
    build_surrogate,
    build_timm_model,
    compute_logits_and_gradient,
)
from torch import nn

from vea_dist.runtime.policy import ExecutionPolicy

SMALL_MODELS = {
    "convnext": lambda: timm.create_model("test_convnext"),
    "levit": lambda: timm.create_model("levit_128s", img_size=64, depth=(1, 1, 1)),
    "tnt": lambda: timm.create_model("tnt_s_legacy_patch16_224", img_size=64, depth=1),
    "rope": lambda: timm.create_model("vit_small_patch16_rope_224", img_size=64, depth=1),
    "torchvision-swin": lambda: torchvision.models.SwinTransformer(
        [4, 4], 16, [2, 1], [2, 4], [4, 4]
    ),
    "torchvision-vit": lambda: torchvision.models.VisionTransformer(64, 16, 2, 4, 32, 64),
}


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_converted_library_model_matches_the_original(name):
    torch.manual_seed(0)
    model, images = SMALL_MODELS[name]().eval(), torch.rand(1, 3, 64, 64)
    for weight in model.parameters():
        if weight.ndim == 2:  # torchvision initialises its ViT's head to zero
            nn.init.normal_(weight, std=0.02)
    # In a batch of two, since LeViT's own gradient is wrong at batch size 1.
    expected = compute_logits_and_gradient(lambda x: model(x.repeat(2, 1, 1, 1))[:1], images)
    assert_relative_error(compute_logits_and_gradient(build_surrogate(model), images), expected)
    assert_relative_error([build_surrogate(model, precision="bf16")(images)], expected[:1], 0.1)


@pytest.mark.parametrize("name", ["pit_ti_224", "visformer_tiny"])
def test_dense_convolutions_match_grouped_ones(name, monkeypatch):
    model, images = build_timm_model(name)
    monkeypatch.setattr(ExecutionPolicy, "use_dense_convolution", True)
    surrogate = build_surrogate(model)
    assert any(getattr(layer, "groups", 1) > 1 for layer in model.modules())
    assert all(getattr(layer, "groups", 1) == 1 for layer in surrogate.variants[None].modules())
    assert_relative_error(
        compute_logits_and_gradient(surrogate, images), compute_logits_and_gradient(model, images)
    )


def build_hooked_cnn():
    model = build_cnn()
    model[-1].register_forward_hook(lambda module, inputs, logits: logits.flip(1))
    return model


def build_normalized_cnn(norm):
    model = build_cnn()
    with warnings.catch_warnings(action="ignore"):  # about deprecation
        norm(model[-1])
    return model.eval()


def build_pooling_cnn():
    layers = torch.nn.Conv2d(3, 2, 2, stride=2), torch.nn.AdaptiveAvgPool2d((7, None))
    return torch.nn.Sequential(*layers, torch.nn.Flatten())


@pytest.mark.parametrize(
    "build",
    [
        build_hooked_cnn,
        build_pooling_cnn,
        lambda: build_normalized_cnn(torch.nn.utils.spectral_norm),
        lambda: build_normalized_cnn(torch.nn.utils.weight_norm),
    ],
)
def test_converted_user_module_matches_the_original(build):
    model, images = build(), create_batch()[0]
    surrogate = build_surrogate(model)
    assert_relative_error(
        compute_logits_and_gradient(surrogate, images), compute_logits_and_gradient(model, images)
    )


class ViewLinear(torch.nn.Linear):
    def __init__(self):
        super().__init__(4 * 30 * 30, 5)

    def forward(self, features):
        return super().forward(features.view(len(features), -1))


@pytest.mark.parametrize("wrap", [lambda layer: layer, torch.nn.utils.parametrizations.weight_norm])
def test_user_code_receives_contiguous_tensors(wrap):
    model, images = (
        torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), wrap(ViewLinear())),
        create_batch()[0],
    )
    assert_relative_error([build_surrogate(model)(images)], [model(images)])


class HybridModel(torch.nn.Module):
    """Features become tokens, as in LeViT and NextViT."""

    def __init__(self):
        super().__init__()
        self.norm, self.head = torch.nn.BatchNorm2d(3), torch.nn.Linear(3, 5)

    def forward(self, images):
        return self.head(self.norm(images).flatten(2).mT).tanh().mean(1)


def test_batch_norm_gradient_is_correct_at_batch_size_one():
    model, images = HybridModel().eval(), create_batch(2)[0]
    single_gradient = compute_logits_and_gradient(build_surrogate(model), images[:1])[1]
    assert_relative_error(
        [single_gradient / 2], [compute_logits_and_gradient(model, images)[1][:1]]
    )
