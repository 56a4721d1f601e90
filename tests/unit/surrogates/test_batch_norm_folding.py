"""Models with folded batch norms, against the originals."""

import pytest
import timm
import torch
import torchvision
from support.data import create_batch
from support.models import (
    assert_relative_error,
    build_surrogate,
    build_timm_model,
    compute_logits_and_gradient,
)
from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification

from vea_dist.models.classifier import Classifier


def build_sequence(*layers):
    return nn.Sequential(*layers, nn.Flatten())


def build_with_a_repeated_convolution():
    convolution = nn.Conv2d(3, 3, 1)
    return build_sequence(convolution, nn.BatchNorm2d(3), nn.Tanh(), convolution)


# A function that builds each model, and the number of norms that cannot be folded.
MODELS = {
    "timm": (lambda: timm.create_model("resnet10t"), 1),
    "torchvision": (
        lambda: torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1] * 4),
        0,
    ),
    "transformers": (
        lambda: ResNetForImageClassification(ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1])),
        0,
    ),
    "between": (
        lambda: build_sequence(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3)),
        0,
    ),
    "padded": (lambda: build_sequence(nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3, padding=1)), 1),
    "repeated": (build_with_a_repeated_convolution, 0),
}


def count_batch_norms(surrogate):
    return sum(isinstance(layer, nn.BatchNorm2d) for layer in surrogate.variants[None].modules())


def assert_same_function(surrogate, model, images):
    """Compare in float64, since rounding can flip a ReLU."""
    expected = compute_logits_and_gradient(model.double(), images.double())
    assert_relative_error(compute_logits_and_gradient(surrogate, images.double()), expected, 1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_folding_keeps_the_logits_and_the_gradient(name):
    torch.manual_seed(0)
    build_net, remaining_count = MODELS[name]
    model = Classifier(build_net(), name=name).eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.uniform_(0.5, 1.5)
    surrogate = build_surrogate(model, precision=64)
    assert count_batch_norms(surrogate) == remaining_count
    assert_same_function(surrogate, model, create_batch()[0])


def test_visformer_keeps_only_its_last_norm():
    model, images = build_timm_model("visformer_tiny")
    surrogate = build_surrogate(model, precision=64)
    assert count_batch_norms(surrogate) == 1
    assert_same_function(surrogate, model, images)


def test_a_hooked_norm_is_kept():
    model = build_sequence(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval()
    model[1].register_forward_hook(lambda layer, inputs, output: -output)
    assert_same_function(build_surrogate(model, precision=64), model, create_batch()[0])
