"""The paper's four surrogates at full size, against the reference implementation."""

import pytest
import torch
from support.models import TEST_PARAMS, assert_matches_reference, build_surrogate

from vea_dist.models.loading import build_model
from vea_dist.options.model import ModelSpec

# The number of injection points in attention layers and in MLPs.
INJECTION_POINT_COUNTS = {
    "vit_base_patch16_224.augreg_in21k_ft_in1k": (12, 12),
    "pit_b_224.in1k": (13, 13),
    "deit_base_distilled_patch16_224.fb_in1k": (12, 12),
    "visformer_small.in1k": (8, 15),
}


@pytest.mark.parametrize("name", INJECTION_POINT_COUNTS)
def test_each_augmentation_matches_the_reference(name):
    torch.manual_seed(0)
    size = 224 if name.startswith("visformer") else 64  # fewer tokens, but all layers
    model = build_model(name, ModelSpec(pretrained=False, arguments={"img_size": size}))
    images = torch.rand(2, 3, size, size)
    # With untrained batch norms, Visformer's activations grow until rounding errors dominate.
    torch.optim.swa_utils.update_bn([images], model)
    surrogate = build_surrogate(model, *TEST_PARAMS)
    unaugmented = surrogate(images[:1])
    for strategy in TEST_PARAMS:
        logits, count = assert_matches_reference(model, surrogate, strategy, images[:1])
        assert count == INJECTION_POINT_COUNTS[name][strategy == "mfm"]
        assert not torch.allclose(logits, unaugmented)
