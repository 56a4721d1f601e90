"""Shared layers and stacked passes, against separate passes."""

import pytest
import torch
from support.data import create_batch
from support.models import FAMILIES, TEST_PARAMS, assert_relative_error, build_timm_model, build_vit

from vea_dist import Attack
from vea_dist.attacks.criterion import Criterion
from vea_dist.attacks.ensemble import Ensemble
from vea_dist.attacks.pass_sum import sum_passes

AUGMENTATIONS = [*TEST_PARAMS] * 2


def create_ensemble(name, max_batch_size, base="mi"):
    model, images = build_timm_model(name)
    attack = Attack(model, params={name: TEST_PARAMS}, base=base, precision=64)
    arguments = attack.settings, attack.constraint, attack.params, max_batch_size
    ensemble = Ensemble(attack.surrogates, Criterion(torch.tensor([3, 5])), "ab", *arguments)
    return ensemble, images.double().requires_grad_()


@pytest.mark.parametrize(("max_batch_size", "base"), [(2, "mi"), (4, "mi"), (4, "di")])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_sums_equal_those_of_separate_passes(name, max_batch_size, base):
    ensemble, images = create_ensemble(name, max_batch_size, base)
    log_loss, gradient = sum_passes(ensemble, 0, images, AUGMENTATIONS)
    assert ensemble.stats.get_pass_counts(0) == (6, 6)

    ensemble.start_step(0)
    loss = sum(
        torch.nn.functional.cross_entropy(
            ensemble.compute_logits(0, images, augmentation),
            ensemble.criterion.classes,
            reduction="none",
        )
        for augmentation in AUGMENTATIONS
    )
    expected = loss, *torch.autograd.grad(loss.sum(), images)
    assert_relative_error((log_loss.exp(), gradient.values), expected, 1e-9)


def record_batch_sizes(ensemble, path):
    """Return a list that receives the row count of each call of a layer, in any variant."""
    sizes = []
    for variant in ensemble.surrogates[0].variants.values():
        layer = variant.net.get_submodule(path)
        layer.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


@pytest.mark.parametrize(
    ("name", "path", "max_batch_size", "expected"),
    [
        ("vit_tiny_patch16_224", "patch_embed.proj", 4, [2]),
        ("vit_tiny_patch16_224", "blocks.0", 4, [4, 4, 4]),
        ("vit_tiny_patch16_224", "blocks.0", 3, [2] * 6),
        ("pit_ti_224", "patch_embed.conv", 2, [2]),
        ("visformer_tiny", "stem.0", 2, [2]),
        ("visformer_tiny", "stage1.0", 2, [2] * 3),  # once, and in each pass of mfm
    ],
)
def test_each_layer_runs_no_more_often_than_needed(name, path, max_batch_size, expected):
    ensemble, images = create_ensemble(name, max_batch_size)
    sizes = record_batch_sizes(ensemble, path)
    sum_passes(ensemble, 0, images, AUGMENTATIONS)
    assert sizes == expected


class AverageOverFlips(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = build_vit()

    def forward(self, images):
        return sum(self.model(torch.cat([images, images.flip(3)])).chunk(2))


def test_a_model_that_reorders_rows_has_the_same_result_at_any_batch_size():
    results = [
        Attack(AverageOverFlips(), steps=2, precision=64, batch_size=size)(*create_batch(2))
        for size in (2, 8)
    ]
    torch.testing.assert_close(*results)


def test_stacked_passes_of_one_image_are_separated_when_memory_runs_out():
    def limit_rows(layer, inputs):
        if len(inputs[0]) > 1:
            raise torch.OutOfMemoryError

    attack, batch = Attack(build_vit(), steps=1, precision=64, batch_size=4), create_batch(1)
    expected = attack(*batch)
    attack.surrogates[0].variants["mhd"].net.blocks.register_forward_pre_hook(limit_rows)
    torch.testing.assert_close(attack(*batch), expected)
