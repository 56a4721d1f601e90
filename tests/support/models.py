"""Small models, their entries for the option `models`, and comparisons of their gradients."""

import os
import time
from pathlib import Path
from unittest import mock

import timm
import torch
import yaml
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from vea_dist.models.classifier import Classifier
from vea_dist.options.attack import DEFAULT_AUGMENTATION_PARAMS
from vea_dist.runtime.policy import ExecutionPolicy
from vea_dist.surrogates.sampling import PassSampler
from vea_dist.surrogates.surrogate import Surrogate

SIZE, CLASSES = 32, 10
SURROGATES = ["one", "two"]
VALUES = DEFAULT_AUGMENTATION_PARAMS | {"damping": {"scores": 0.4, "mlp": 0.85}}  # by strategy
VIT = {"img_size": SIZE, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 4}
TEST_PARAMS = {"mhd": {"tau": 0.4}, "ass": {"s": 0.8, "xi": 0.5}, "mfm": {"rho": 0.3}}
IDENTITY_PARAMS = {"mhd": {"tau": 0}, "ass": {"s": 1, "xi": 0}, "mfm": {"rho": 0}}
SMALL_VIT = {"img_size": 64, "embed_dim": 48, "depth": 2, "num_heads": 4}
SMALL_SWIN = {"embed_dim": 24, "depths": (2, 1), "num_heads": (2, 4)}
# The constructor arguments of a small model of each supported family.
FAMILIES = {
    "vit_tiny_patch16_224": SMALL_VIT,
    "deit_tiny_distilled_patch16_224": SMALL_VIT,
    "pit_ti_224": {"img_size": 64, "base_dims": [8, 8, 8], "depth": [1, 1, 1]},
    "visformer_tiny": {"img_size": 64, "embed_dim": 48, "depth": (1, 1, 1)},
    "swin_tiny_patch4_window7_224": SMALL_SWIN | {"img_size": 56},
    "swinv2_tiny_window8_256": SMALL_SWIN | {"img_size": 64},
    "beit_base_patch16_224": SMALL_VIT,
    "eva02_tiny_patch14_224": SMALL_VIT | {"img_size": 56},
    "cait_xxs24_224": SMALL_VIT,
    "convit_tiny": SMALL_VIT | {"embed_dim": 12, "local_up_to_layer": 1},
}


def build_vit(seed=0, classes=CLASSES, **changes):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        net = VisionTransformer(**VIT | changes, num_classes=classes)
        for weight in net.parameters():  # timm's initialisation gives uniform attention
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.15)
    return Classifier(net, name=f"vit-{seed}", size=(SIZE, SIZE), mean=0.5, std=0.5).eval()


def build_cnn(classes=CLASSES):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.AdaptiveAvgPool2d(1)
        return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(8, classes)).eval()


class Brightness(nn.Module):
    """Predicts class c for a mean 8-bit intensity near 25 c + 12, so that labels are known."""

    def __init__(self, size=None, logits=CLASSES, first=0, as_list=False):
        super().__init__()
        self.size, self.as_list = size, as_list
        self.centres = nn.Buffer((torch.arange(logits) - first) * 25.0 + 12)

    def forward(self, images):
        assert self.size in (None, images.shape[-1])
        logits = -(images.mean((1, 2, 3))[:, None] * 255 - self.centres).abs() / 10
        return [logits] if self.as_list else logits


class Counting(Brightness):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, images):
        self.calls += 1
        return super().forward(images)


class Slow(nn.Module):
    """Sleeps for TOY_SECONDS in each call, and for as long as the file TOY_PAUSE_FILE exists.

    On rank 1, it raises in call TOY_FAILS_AT.
    """

    def __init__(self):
        super().__init__()
        self.inner, self.calls = build_vit(), 0

    def forward(self, images):
        self.calls += 1
        time.sleep(float(os.environ.get("TOY_SECONDS", 0)))
        while os.path.exists(os.environ.get("TOY_PAUSE_FILE", "")):
            time.sleep(0.1)
        on_rank_1 = torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
        if on_rank_1 and self.calls == int(os.environ.get("TOY_FAILS_AT", 0)):
            raise RuntimeError("the toy broke")
        return self.inner(images)


def describe_module(name, **arguments):
    return {"module": f"{__file__}:{name}", "arguments": arguments}


MODELS = {
    "one": describe_module("build_vit", seed=1),
    "two": describe_module("build_vit", seed=2),
    "cnn": describe_module("build_cnn"),
    "slow": describe_module("Slow"),
    "bright": describe_module("Brightness"),
}


def build_patched_vit():
    model = build_vit()
    net = model.net
    net.forward_head = lambda tokens: net.head(tokens[:, 1:].mean(1))
    return model


def write_model_config(**models):
    Path("models.yaml").write_text(yaml.safe_dump({"models": MODELS | models}))
    return "--config", "models.yaml"


def get_short_settings(method, steps=2, passes=2):
    """Return settings for a short attack, with only the options that `method` uses."""
    if method == "vea-plus":
        return {"method": method, "passes": passes}
    if method == "noise":
        return {"method": method}
    return {"method": method, "steps": steps} | ({"loop": 1} if method == "vea" else {})


def build_timm_model(name):
    """Return the small model of a family in `FAMILIES`, and a batch of two images for it."""
    torch.manual_seed(0)
    net, size = timm.create_model(name, **FAMILIES[name]), FAMILIES[name]["img_size"]
    for weight in net.parameters():  # some families initialise their residual branches near zero
        nn.init.normal_(weight, std=0.3)
    images = torch.rand(2, 3, size, size)
    torch.optim.swa_utils.update_bn([images], net)
    return Classifier(net, name=name).eval().requires_grad_(False), images


def build_surrogate(model, *strategies, precision=32):
    policy = ExecutionPolicy.from_device(torch.device("cpu"), precision)
    return Surrogate(model, getattr(model, "name", "model"), policy, strategies)


def compute_logits_and_gradient(forward, images):
    images = images.clone().requires_grad_()
    logits = forward(images)
    loss = nn.functional.cross_entropy(logits, torch.zeros(len(images)).long())
    return logits.detach(), torch.autograd.grad(loss, images)[0]


def assert_relative_error(actual_tensors, expected_tensors, tolerance=1e-4):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert expected.norm() > 0
        assert (actual - expected).norm() <= tolerance * expected.norm()


class RecordingSampler(PassSampler):
    """Appends each sample to `samples`."""

    def __init__(self, params):
        super().__init__(params, torch.device("cpu"), 5)
        self.samples = []

    def record_sample(self, sample):
        self.samples.append(sample)
        return sample

    def sample_head_mask(self, head_count):
        return self.record_sample(super().sample_head_mask(head_count))

    def sample_score_scale(self, shape, dtype):
        return self.record_sample(super().sample_score_scale(shape, dtype))

    def sample_permutation(self, token_count):
        return self.record_sample(super().sample_permutation(token_count))


def assert_matches_reference(model, surrogate, strategy, images):
    """Compare logits and gradient with benchmarks/plain.py, given the same random samples.

    Returns:
        The logits, and the number of injection points, which must be equal in both.
    """
    from benchmarks import plain  # not importable in the subprocesses that load this file

    sampler = RecordingSampler(TEST_PARAMS[strategy])
    actual = compute_logits_and_gradient(
        lambda x: surrogate.forward_with_samplers(x, strategy, sampler), images
    )
    samples = list(sampler.samples)

    def fill_score_scale(tensor, *_):
        scale = samples.pop(0)  # in the last block, for the prefix tokens' queries alone
        tensor.fill_(1)[:, :, : scale.shape[1]] = scale
        return tensor

    with (
        plain.augmented(model, strategy, TEST_PARAMS[strategy]),
        mock.patch(
            "torch.rand_like", side_effect=lambda _: samples.pop(0).float().view(1, -1, 1, 1)
        ),
        mock.patch("torch.randperm", side_effect=lambda *_, **__: samples.pop(0)),
        mock.patch("torch.Tensor.uniform_", fill_score_scale),
    ):
        expected = compute_logits_and_gradient(model, images)
    assert samples == []
    assert_relative_error(actual, expected)
    return actual[0], len(sampler.samples)
