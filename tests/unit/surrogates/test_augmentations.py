"""MHD, ASS and MFM in each model family, against the reference implementation."""

import weakref
from functools import partial

import pytest
import torch
from support.data import create_batch
from support.models import (
    FAMILIES,
    IDENTITY_PARAMS,
    TEST_PARAMS,
    assert_matches_reference,
    assert_relative_error,
    build_surrogate,
    build_timm_model,
    build_vit,
    compute_logits_and_gradient,
)
from torch import nn

from vea_dist import InputError, load_model
from vea_dist.surrogates import architectures
from vea_dist.surrogates.sampling import PassSampler

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_augmentation_matches_the_reference(name):
    model, images = build_timm_model(name)
    surrogate = build_surrogate(model, *TEST_PARAMS)
    for strategy in TEST_PARAMS:
        logits, _ = assert_matches_reference(model, surrogate, strategy, images)
        assert not torch.allclose(logits, surrogate(images))


@pytest.mark.parametrize("name", FAMILIES)
def test_identity_parameters_in_bf16_approximate_the_original(name):
    model, images = build_timm_model(name)
    surrogate = build_surrogate(model, *IDENTITY_PARAMS, precision="bf16")
    expected = compute_logits_and_gradient(model, images)
    for strategy, params in IDENTITY_PARAMS.items():
        forward = partial(surrogate.forward_augmented, strategy=strategy, values=params)
        assert_relative_error(compute_logits_and_gradient(forward, images), expected, 0.2)


@pytest.mark.parametrize("strategy", TEST_PARAMS)
def test_bf16_is_close_to_float32(strategy):
    results = []
    for precision in ("bf16", "32"):
        surrogate = build_surrogate(build_vit(), strategy, precision=precision)
        forward = partial(
            surrogate.forward_augmented, strategy=strategy, values=TEST_PARAMS[strategy]
        )
        results.append(compute_logits_and_gradient(forward, create_batch()[0]))
    assert results[0][0].dtype == torch.float32
    assert not torch.equal(results[0][0], results[1][0])
    assert_relative_error(*results, tolerance=0.1)


def test_samples_follow_their_distributions():
    sampler = PassSampler({"tau": 0.3, "s": 0.7, "xi": 0.2}, CPU, 0)
    assert sampler.sample_head_mask(20_000).float().mean() == pytest.approx(0.7, abs=0.01)
    scale = sampler.sample_score_scale((3, 151, 151), torch.float32)
    quantiles = scale.quantile(torch.tensor([0, 0.25, 0.5, 0.75, 1]))
    assert quantiles.tolist() == pytest.approx([0.5, 0.6, 0.7, 0.8, 0.9], abs=0.004)
    assert sorted(sampler.sample_permutation(9).tolist()) == list(range(9))


@pytest.mark.parametrize("strategy", TEST_PARAMS)
def test_a_pass_depends_only_on_its_key(strategy):
    surrogate, images = build_surrogate(build_vit(), strategy), create_batch()[0]
    first, second, third = (
        surrogate.forward_augmented(images, strategy, TEST_PARAMS[strategy], key)
        for key in (0, 1, 0)
    )
    assert torch.equal(first, third)
    assert not torch.equal(first, second)


def test_the_sampler_is_released_after_its_pass():
    surrogate = build_surrogate(build_vit(), "mhd")
    sampler = PassSampler(TEST_PARAMS["mhd"], CPU, 0)
    surrogate.forward_with_samplers(create_batch()[0], "mhd", sampler)
    reference = weakref.ref(sampler)
    del sampler
    assert reference() is None


def test_timm_gradient_checkpointing_does_not_change_the_gradient():
    model, images = build_timm_model("beit_base_patch16_224")
    results = []
    for is_enabled in (False, True):
        model.net.set_grad_checkpointing(is_enabled)
        surrogate = build_surrogate(model, "ass")
        forward = partial(surrogate.forward_augmented, strategy="ass", values=TEST_PARAMS["ass"])
        results.append(compute_logits_and_gradient(forward, images))
    assert_relative_error(*results)


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "mobilevitv2_050"])
def test_a_model_without_injection_points_is_rejected(name):
    model = load_model(name, pretrained=False)
    for strategy in TEST_PARAMS:
        with pytest.raises(InputError, match=f"{name} has no injection point for .* {strategy}"):
            build_surrogate(model, strategy)


class CustomMlp(nn.Sequential):
    """An MLP class from a library that the package does not import."""


def test_an_injection_point_can_be_registered_by_dotted_path(monkeypatch):
    model = build_vit()
    for block in model.net.blocks:
        block.mlp = CustomMlp(block.mlp)
    monkeypatch.setitem(architectures.MLP_ATTRIBUTES, f"{__name__}.CustomMlp", "mlp")
    assert_matches_reference(model, build_surrogate(model, "mfm"), "mfm", create_batch()[0])
