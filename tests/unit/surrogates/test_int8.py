"""Surrogates in int8, against the same surrogates in float32."""

import pytest
import timm
import torch
from support.data import create_batch
from support.hardware import REQUIRES_INT8
from support.models import (
    TEST_PARAMS,
    assert_relative_error,
    build_cnn,
    build_surrogate,
    build_vit,
    compute_logits_and_gradient,
)

from vea_dist import Attack
from vea_dist.models.classifier import Classifier

pytestmark = REQUIRES_INT8
# Models that are wide enough to be quantised.
MODELS = {
    "vit_tiny_patch16_224": {"depth": 2},
    "visformer_tiny": {"embed_dim": 288, "depth": (1, 1, 1)},
    "pit_ti_224": {"base_dims": [64, 64, 64], "depth": [1, 1, 1]},
    "beit_base_patch16_224": {"embed_dim": 192, "depth": 2},
}


def build_model(name="vit_tiny_patch16_224"):
    torch.manual_seed(0)
    net = timm.create_model(name, img_size=32, **MODELS[name])
    return Classifier(net, name=name).eval().requires_grad_(False)


def build_model_with_outliers():
    model = build_model()
    for block in model.net.blocks:  # a constant channel, which the next layer ignores
        block.norm2.bias[0], block.mlp.fc1.weight[:, 0] = 1e4, 0
    return model


def count_int8_calls(function):
    with torch.autograd.profiler.profile() as profile:
        function()
    return sum(event.name == "onednn::qlinear_pointwise" for event in profile.function_events)


@pytest.mark.parametrize("strategy", TEST_PARAMS)
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_are_close_to_float32(name, strategy):
    model, (images, _), results = build_model(name), create_batch(), []
    for precision in ("int8", 32):
        surrogate = build_surrogate(model, strategy, precision=precision)
        results += [
            compute_logits_and_gradient(
                lambda x, s=surrogate: s.forward_augmented(x, strategy, TEST_PARAMS[strategy], 0),
                images,
            )
        ]
    assert_relative_error(*results, tolerance=0.08)
    assert not torch.allclose(results[0][1], results[1][1], rtol=1e-3, atol=0)


def test_an_attack_is_quantised_but_a_prediction_is_not():
    model, (images, labels) = build_model(), create_batch()
    attack = Attack(model, method="ens", steps=1, precision="int8")
    torch.testing.assert_close(attack.compute_logits(images)[0], model(images))
    # Four layers in each of two blocks, forward and backward.
    assert count_int8_calls(lambda: attack(images, labels)) == 16


def test_an_image_has_the_same_result_in_any_batch():
    images, labels = create_batch()
    attack = Attack(build_model(), steps=2, precision="int8")
    is_equal = attack(images, labels)[:1] == attack(images[:1], labels[:1])
    assert is_equal.float().mean() > 0.99


def test_a_model_with_outlier_activations_runs_in_float32():
    model = build_model_with_outliers()
    results = [
        Attack(model, method="ens", steps=2, precision=precision)(*create_batch())
        for precision in ("int8", 32)
    ]
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("method", "factory", "expected"),
    [
        ("vea", build_model, "int8"),
        ("vea-plus", build_model, "int8"),
        ("ens", build_model, "32"),
        ("pgd", build_model, "32"),
        (lambda models, images, labels, epsilon: images, build_model, "32"),
        ("vea", build_vit, "32"),  # too narrow to be quantised
        ("vea", build_model_with_outliers, "32"),
        ("vea-plus", build_cnn, "32"),
    ],
)
def test_without_bf16_auto_is_int8_where_it_applies(method, factory, expected, cpu_without_bf16):
    attack = Attack(factory(), method=method)
    attack.get_class_count(32, 32)
    assert attack.policy.precision == expected
