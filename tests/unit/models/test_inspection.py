"""The FLOPs that a run records, against closed-form counts."""

import pytest
from support.models import CLASSES, SIZE, VIT, build_cnn, build_timm_model, build_vit
from torchvision.models import VisionTransformer

from vea_dist.models.classifier import Classifier
from vea_dist.models.inspection import count_flops

PATCH, WIDTH, DEPTH, HEADS = (
    VIT[name] for name in ("patch_size", "embed_dim", "depth", "num_heads")
)


def build_torchvision_vit():
    net = VisionTransformer(SIZE, PATCH, DEPTH, HEADS, WIDTH, 4 * WIDTH, num_classes=CLASSES)
    return Classifier(net, name="torchvision").eval()


@pytest.mark.parametrize("build", [build_vit, build_torchvision_vit])
def test_a_vit_counts_its_patches_blocks_and_head(build):
    tokens = (SIZE // PATCH) ** 2 + 1
    block = 12 * tokens * WIDTH**2 + 2 * tokens**2 * WIDTH
    multiply_adds = 3 * SIZE**2 * WIDTH + DEPTH * block + WIDTH * CLASSES
    assert count_flops(build(), SIZE) == 2 * multiply_adds


def test_a_cnn_counts_its_convolution_and_head():
    multiply_adds = (SIZE - 2) ** 2 * 8 * 3 * 3 * 3 + 8 * CLASSES
    assert count_flops(Classifier(build_cnn(), name="cnn"), SIZE) == 2 * multiply_adds


def test_the_count_does_not_depend_on_requires_grad():
    model, _ = build_timm_model("cait_xxs24_224")  # passes a view of a parameter to a module
    assert count_flops(model, 64) == count_flops(model.requires_grad_(), 64)
