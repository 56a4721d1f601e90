"""Surrogates with any output convention, patched methods or randomness, through `Attack`."""

import random
import threading
import warnings
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.data import create_batch
from support.models import build_cnn, build_patched_vit, build_vit
from torch import nn

from vea_dist import Attack, InputError
from vea_dist.models.classifier import Classifier

run_ens = partial(Attack, method="ens", steps=2, precision=32)


class Wrapper(nn.Module):
    def __init__(self, convert, scale=1):
        super().__init__()
        self.model, self.convert, self.scale = build_vit(), convert, scale

    def forward(self, images):
        return self.convert(self.model(images) * self.scale)


def compute_agreement(first, second):
    images, labels = create_batch()
    return (first(images, labels) == second(images, labels)).float().mean()


@pytest.mark.parametrize(
    ("convert", "scale"),
    [
        (nn.Softmax(1), 3),
        (nn.Softmax(1), 500),  # the probabilities underflow
        (nn.LogSoftmax(1), 500),
        (torch.sigmoid, 100),
        (lambda logits: logits.sigmoid().clamp(1e-7, 1 - 1e-7).double(), 100),
        (lambda logits: 100 * logits.softmax(1), 3),
        (lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True), 3),
        (lambda logits: [logits, -logits], 1),  # auxiliary logits last
        (lambda logits: (logits[:, :, None, None], logits), 1),
        (lambda logits: {"features": logits[:, :4], "logits": logits}, 1),
        (lambda logits: SimpleNamespace(hidden=logits[:, :4], logits=logits), 1),
        (lambda logits: namedtuple("Output", "hidden logits")(logits[:, :4], logits), 1),
        (torch.squeeze, 1),
    ],
)
def test_an_output_convention_gives_the_attack_on_the_logits(convert, scale):
    expected = run_ens(Wrapper(nn.Identity(), scale))
    assert compute_agreement(run_ens(Wrapper(convert, scale)), expected) > 0.995


def test_features_beside_the_logits_need_output_or_classes():
    model = Wrapper(lambda logits: (logits.repeat(1, 2), logits))
    with pytest.raises(InputError, match=r"0: \(1, 20\), 1: \(1, 10\).*Set `output`"):
        run_ens(model)(*create_batch())
    for choice in ({"output": 1}, {"output": -1}, {"logit_count": 10}):
        chosen = Classifier(model, name="chosen", **choice)
        assert compute_agreement(run_ens(chosen), run_ens(build_vit())) == 1


@pytest.mark.parametrize("convert", [lambda z: z, lambda z: z[:, 0], lambda z: z.sigmoid()[:, 0]])
def test_a_single_logit_is_binary_classification(convert):
    pair = Wrapper(lambda logits: logits[:, :2] * torch.tensor([0, 1]))
    single, images = Wrapper(lambda logits: convert(logits[:, 1:2])), create_batch()[0]
    assert torch.equal(run_ens(single)(images, [0, 1, 1]), run_ens(pair)(images, [0, 1, 1]))


def build_vit_with_lock():
    model = build_vit()
    model.net.lock = threading.Lock()
    return model


class ReadsAttentionAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = build_vit()

    def forward(self, images):
        sign = 1 if hasattr(self.model.net.blocks[0].attn, "q_norm") else -1
        return sign * self.model(images)


def compute_fgsm(model, images, labels):
    images = images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(images), labels), images)
    return (images + 16 / 255 * gradient.sign()).clamp(0, 1)


@pytest.mark.parametrize("precision", ["32", "bf16"])
@pytest.mark.parametrize("build", [build_patched_vit, build_vit_with_lock, ReadsAttentionAttribute])
def test_a_surrogate_that_cannot_be_rewritten_runs_unmodified(build, precision):
    model, (images, labels) = build(), create_batch()
    actual = run_ens(model, steps=1, precision=precision)(images, labels)
    assert torch.isclose(actual, compute_fgsm(model, images, labels)).float().mean() > 0.98


def test_strategies_apply_to_an_unrewritten_copy_or_report_the_cause():
    model, (images, labels) = ReadsAttentionAttribute(), create_batch()
    neutral = {"mine": {"mhd": {"tau": 0}, "ass": {"s": 1, "xi": 0}, "mfm": {"rho": 0}}}
    actual = Attack({"mine": model}, params=neutral, steps=1)(images, labels)
    assert torch.isclose(actual, compute_fgsm(model, images, labels)).float().mean() > 0.995
    with pytest.raises(InputError, match=r"need a copy of the surrogate vit-0.*lock"):
        Attack([build_vit_with_lock()])


def build_model_with_non_leaf_tensors():
    model = build_cnn()
    model.scaled_weight = model[0].weight * 2
    model.history = [model[0].weight.sum()]
    return model


def build_exported_model():
    dynamic_shapes = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(build_cnn(), create_batch()[:1], dynamic_shapes=dynamic_shapes)
    return program.module()


@pytest.mark.parametrize("precision", ["32", "bf16"])
@pytest.mark.parametrize(
    "build",
    [
        build_model_with_non_leaf_tensors,
        build_exported_model,
        lambda: build_cnn().half(),
        lambda: build_cnn().bfloat16(),
    ],
)
def test_a_module_in_another_form_gives_the_attack_on_the_plain_module(build, precision):
    images, labels = create_batch()
    actual = run_ens(build(), steps=1, precision=precision)(images, labels)
    assert torch.isclose(actual, compute_fgsm(build_cnn(), images, labels)).float().mean() > 0.97


def test_a_vit_with_a_non_leaf_tensor_takes_the_strategies():
    model = build_vit()
    model.net.scaled_token = model.net.cls_token * 2
    run_vea = partial(Attack, steps=1, precision=32)
    assert compute_agreement(run_vea({"vit": model}), run_vea({"vit": build_vit()})) == 1


def test_a_quantised_surrogate_is_rejected_for_its_missing_gradient():
    with warnings.catch_warnings(action="ignore"):
        model = torch.ao.quantization.quantize_dynamic(build_cnn(), {nn.Linear})
    with pytest.raises(InputError, match="int8 is not differentiable"):
        run_ens({"int8": model})(*create_batch())


class NoisyModel(nn.Module):
    def __init__(self, sample_noise):
        super().__init__()
        self.model, self.sample_noise = build_cnn(), sample_noise

    def forward(self, images):
        return self.model(images + self.sample_noise(images))


@pytest.mark.parametrize(
    "sample_noise",
    [
        torch.randn_like,
        lambda images: torch.tensor(np.random.randn(*images.shape)).float(),
        lambda images: images.roll(random.randrange(32), -1),
    ],
)
def test_a_randomised_surrogate_follows_the_seed_and_each_images_key(sample_noise):
    model, images, labels = NoisyModel(sample_noise), create_batch(1)[0].repeat(3, 1, 1, 1), [0] * 3
    first = run_ens(model)(images, labels, keys=list("abc"))
    torch.manual_seed(99), np.random.seed(99), random.seed(99)
    assert torch.equal(run_ens(model)(images[:2], labels[:2], keys=list("ca")), first[[2, 0]])
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(run_ens(model, seed=1)(images, labels, keys=list("abc")), first)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x, y: run_ens(build_vit()).on_bytes(x, y, list("abc")),
            "uint8 .* not torch.float32",
        ),
        (lambda x, y: run_ens(build_vit(), base="di")(x, y, ["a"]), "each of 3 images, not 1"),
        (lambda x, y: run_ens(build_vit())(x, y, "abc"), "not one string"),
        (lambda x, y: run_ens(build_vit())(x, ["cat"] * 3), "labels must be class indices"),
        (lambda x, y: Attack(build_vit(), targeted="false"), "targeted must be True or False"),
        (lambda x, y: Attack(build_vit(), method="vea-plus", steps=100), "steps=100 has no effect"),
        (lambda x, y: Attack(build_vit(), enlarge=False, q=5), "q=5.0 has no effect"),
        (lambda x, y: run_ens(build_vit(), params={}), "params has no effect"),
    ],
)
def test_ambiguous_or_unused_arguments_raise(call, message):
    with pytest.raises(InputError, match=message):
        call(*create_batch())
