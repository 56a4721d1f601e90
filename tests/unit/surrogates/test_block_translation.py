"""The ViTs of transformers and torchvision, against timm's with the same weights."""

import re
from functools import partial

import pytest
import torch
import transformers
from support.data import create_batch
from support.models import (
    CLASSES,
    SIZE,
    TEST_PARAMS,
    VALUES,
    VIT,
    assert_relative_error,
    build_surrogate,
    compute_logits_and_gradient,
)
from support.transformers_models import build_transformers_vit
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision.models import vision_transformer

from vea_dist import Attack, InputError
from vea_dist.models.classifier import Classifier
from vea_dist.surrogates.vit_layers import PrefixTokenBlock, PrunableAttention

PARAMS = TEST_PARAMS | {"damping": VALUES["damping"]}
# Substitutions that turn either library's keys into timm's.
TIMM_KEYS = {
    r"^(vit|deit|encoder)\.(embeddings\.)?": "",
    r"layers\.(encoder_layer_)?": "blocks.",
    "class_token": "cls_token",
    "distillation_token": "dist_token",
    "position_embeddings|pos_embedding": "pos_embed",
    r"patch_embeddings\.projection|conv_proj": "patch_embed.proj",
    "layernorm_before|ln_1": "norm1",
    "layernorm_after|ln_2": "norm2",
    r"^(layernorm|ln)\.": "norm.",
    "(self_)?attention": "attn",
    "in_proj_": "qkv.",
    "o_proj|out_proj": "proj",
    r"mlp\.0": "mlp.fc1",
    r"mlp\.3": "mlp.fc2",
    "distillation_classifier": "head_dist",
    r"(cls_)?classifier|heads\.head": "head",
}


def build_torchvision_vit():
    torch.manual_seed(0)
    net = vision_transformer.VisionTransformer(SIZE, 8, 2, 4, 32, 128, num_classes=CLASSES)
    for weight in net.parameters():
        nn.init.normal_(weight, std=0.3)
    return net.eval()


BUILDERS = {
    "torchvision": build_torchvision_vit,
    "vit": build_transformers_vit,
    "vit without qkv bias": partial(build_transformers_vit, qkv_bias=False),
    "deit with teacher": partial(build_transformers_vit, "DeiTForImageClassificationWithTeacher"),
}


def convert_to_timm(net):
    state = {}
    for key, tensor in net.state_dict().items():
        for pattern, replacement in TIMM_KEYS.items():
            key = re.sub(pattern, replacement, key)
        state[key] = tensor
    for key in [key for key in state if "q_proj" in key]:
        parts = [state.pop(key.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        state[key.replace("q_proj", "qkv")] = torch.cat(parts)
    model_class = VisionTransformerDistilled if "dist_token" in state else VisionTransformer
    converted = model_class(**VIT, num_classes=CLASSES, qkv_bias="blocks.0.attn.qkv.bias" in state)
    converted.load_state_dict(state)
    return converted.eval()


def build_verified_surrogate(net, precision=32):
    surrogate = build_surrogate(Classifier(net, name="net"), *PARAMS, precision=precision)
    surrogate.verify(SIZE, SIZE)
    assert surrogate.policy.rewrite
    return surrogate


def run_strategy(surrogate, strategy):
    forward = partial(surrogate.forward_augmented, strategy=strategy, values=PARAMS.get(strategy))
    return compute_logits_and_gradient(forward, create_batch()[0])


@pytest.mark.parametrize(("precision", "tolerance"), [(32, 1e-4), ("bf16", 0.05)])
@pytest.mark.parametrize("family", BUILDERS)
def test_each_strategy_equals_the_strategy_on_timms_vit(family, precision, tolerance):
    net = BUILDERS[family]()
    surrogate = build_verified_surrogate(net, precision)
    reference = build_verified_surrogate(convert_to_timm(net), precision)
    unaugmented_gradient = run_strategy(surrogate, None)[1]
    for strategy in (None, *PARAMS):
        actual = run_strategy(surrogate, strategy)
        assert_relative_error(actual, run_strategy(reference, strategy), tolerance)
        assert torch.equal(actual[1], unaugmented_gradient) == (strategy is None)


@pytest.mark.parametrize("family", BUILDERS)
def test_shared_and_stacked_passes_equal_those_on_timms_vit(family):
    net = BUILDERS[family]()
    actual, expected = (
        Attack(Classifier(model, name="net"), steps=2, precision=64)(*create_batch())
        for model in (net, convert_to_timm(net))
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    "build",
    [
        build_torchvision_vit,
        partial(build_transformers_vit, "DeiTForImageClassification"),
        partial(build_transformers_vit, head_dim=4, hidden_act="relu"),
    ],
)
def test_variants_use_the_fast_layers_and_leave_the_original_unchanged(build):
    net = build()
    description = repr(net)
    variants = build_verified_surrogate(net).variants
    assert repr(net) == description
    assert any(type(layer) is PrefixTokenBlock for layer in variants[None].modules())
    weight_addresses = [
        layer.qkv.weight.data_ptr()
        for variant in variants.values()
        for layer in variant.modules()
        if type(layer) is PrunableAttention
    ]
    assert (len(weight_addresses), len(set(weight_addresses))) == (2 * len(variants), 2)


class MeanPoolingClassifier(nn.Module):
    def __init__(self, attention_mask=None):
        super().__init__()
        self.net, self.attention_mask = build_transformers_vit(), attention_mask

    def forward(self, images):
        output = self.net.vit(images, attention_mask=self.attention_mask)
        return self.net.classifier(output.last_hidden_state.mean(1))


def test_a_backbone_in_a_custom_module_takes_the_strategies():
    surrogate = build_verified_surrogate(MeanPoolingClassifier())
    assert not torch.allclose(run_strategy(surrogate, "mhd")[0], run_strategy(surrogate, None)[0])


def test_a_translation_that_changes_the_logits_is_rejected():
    with pytest.raises(InputError, match="a copy returns different logits"):
        build_verified_surrogate(MeanPoolingClassifier(torch.arange(17)[None] < 4))


def test_a_block_with_a_hook_is_not_translated():
    net, images = build_transformers_vit(), create_batch()[0]
    net.vit.layers[1].attention.register_forward_hook(lambda _, __, output: (-output[0], None))
    assert_relative_error([build_surrogate(net)(images)], [net(images).logits])
    with pytest.raises(InputError, match=r"mhd replaces the ViT blocks of model.*hooks"):
        build_surrogate(net, "mhd")


def test_another_family_of_transformers_is_a_surrogate_for_the_baselines_alone():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    net = transformers.ResNetForImageClassification(config).eval()
    assert build_surrogate(net).verify(SIZE, SIZE) == 2
    with pytest.raises(InputError, match="transformers' ViT and DeiT, and torchvision's ViT"):
        build_surrogate(net, "mhd")
