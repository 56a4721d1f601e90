"""Variants share the original's weights, and nothing else."""

from functools import partial

import pytest
import torch
from support.data import create_batch
from support.models import (
    IDENTITY_PARAMS,
    assert_relative_error,
    build_cnn,
    build_surrogate,
    build_vit,
)

from vea_dist import Attack


def test_library_cnn_runs_channels_last_and_the_original_is_unchanged():
    model, recorded = build_cnn(), []
    surrogate = build_surrogate(model)
    surrogate.variants[None].net[2].register_forward_pre_hook(
        lambda _, features: recorded.extend(features)
    )
    surrogate(create_batch()[0])
    assert recorded[0].is_contiguous(memory_format=torch.channels_last)
    assert model[0].weight.is_contiguous()


def test_variants_do_not_share_hooks():
    model, images = build_vit(), create_batch()[0]
    expected, surrogate = (
        model(images),
        build_surrogate(model, "mfm"),
    )
    surrogate.variants[None].net.norm.register_forward_hook(lambda module, inputs, tokens: -tokens)
    assert_relative_error(
        [model(images), surrogate.forward_augmented(images, "mfm", IDENTITY_PARAMS["mfm"], 0)],
        [expected] * 2,
    )


def test_variants_share_the_original_weights():
    model = build_cnn()
    variant = build_surrogate(model).variants[None]
    assert variant.net[-1].weight.data_ptr() == model[-1].weight.data_ptr()


@pytest.mark.parametrize("precision", ["auto", "bf16", 32])
@pytest.mark.parametrize("build_model", [build_cnn, partial(build_vit, embed_dim=128)])
def test_an_attack_follows_an_update_of_the_weights(build_model, precision, cpu_without_bf16):
    model, batch = build_model(), create_batch()
    settings = {"method": "vea-plus", "passes": 1, "precision": precision}
    attack = Attack(model, **settings)
    before = attack(*batch)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    assert torch.equal(after := attack(*batch), Attack(model, **settings)(*batch))
    assert not torch.equal(after, before)
