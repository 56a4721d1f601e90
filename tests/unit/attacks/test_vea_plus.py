"""`vea-plus` on surrogates other than ViTs, and its default passes."""

import copy
import threading

import pytest
import timm
import torch
import torchvision
from support.data import create_batch
from support.digits import Wrapped, load_digit_images, train_digit_cnn
from support.models import build_cnn, build_surrogate, build_vit, compute_logits_and_gradient
from transformers import ResNetConfig, ResNetForImageClassification

from vea_dist import Attack
from vea_dist.attacks.methods.recipes import GRADIENT_SCALES
from vea_dist.options.commands import AttackOptions

RESNET_CONFIG = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1], "num_labels": 10}
CNNS = {
    "timm resnet": lambda: timm.create_model("test_resnet", zero_init_last=False),
    "timm convnext": lambda: timm.create_model("test_convnext", ls_init_value=1.0),
    "torchvision": lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4),
    "transformers": lambda: ResNetForImageClassification(ResNetConfig(**RESNET_CONFIG)),
}


def run_with_gradient_scaling(surrogate, images, values=GRADIENT_SCALES):
    return compute_logits_and_gradient(
        lambda inputs: surrogate.forward_augmented(inputs, "damping", values, 0), images
    )


@pytest.mark.parametrize("name", CNNS)
def test_only_the_backward_pass_of_a_known_cnn_changes(name):
    torch.manual_seed(0)
    surrogate, (images, _) = build_surrogate(CNNS[name]().eval(), "damping"), create_batch()
    expected_layers = {"residual"} if name == "timm convnext" else {"residual", "relu"}
    assert surrogate.modified_layers == expected_layers
    logits, gradient = compute_logits_and_gradient(surrogate, images)
    for values, is_identity in ((GRADIENT_SCALES, False), ({"residual": 1, "relu": 0}, True)):
        damped_logits, damped_gradient = run_with_gradient_scaling(surrogate, images, values)
        torch.testing.assert_close(damped_logits, logits)
        assert ((damped_gradient - gradient).norm() < 1e-3 * gradient.norm()) == is_identity


def test_a_residual_block_has_the_plain_gradient():
    torch.manual_seed(0)
    block = torchvision.models.resnet.BasicBlock(3, 3).eval()
    model, (images, _) = torch.nn.Sequential(block, torch.nn.Flatten()), create_batch()

    def apply_relu(x):
        width = 0.3 * x.detach().square().mean((1, 2, 3), keepdim=True).sqrt()
        smooth = width * torch.nn.functional.softplus(x / width)
        return x.relu().detach() + smooth - smooth.detach()

    def forward(x):
        branch = block.bn2(block.conv2(apply_relu(block.bn1(block.conv1(x)))))
        return apply_relu(x + 0.6 * branch + 0.4 * branch.detach()).flatten(1)

    actual = run_with_gradient_scaling(build_surrogate(model, "damping"), images)
    torch.testing.assert_close(actual, compute_logits_and_gradient(forward, images))


def test_a_mixed_ensemble_takes_unknown_and_uncopyable_models():
    uncopyable = copy.deepcopy(build_cnn())
    uncopyable.lock = threading.Lock()
    attack = Attack([build_vit(), build_cnn(), uncopyable], method="vea-plus", passes=3)
    images, labels = create_batch()
    assert (attack(images, labels) - images).abs().amax() == pytest.approx(16 / 255)
    expected = [{"attention", "mlp", "layer_norm"}, set(), set()]
    assert [surrogate.modified_layers for surrogate in attack.surrogates] == expected


def test_images_are_mirrored_only_if_that_keeps_their_class(monkeypatch):
    images, labels = (tensor[:50] for tensor in load_digit_images())
    model = train_digit_cnn()
    is_invariant = model(images).argmax(1) == model(images.flip(3)).argmax(1)
    attack = Attack(model, method="vea-plus", passes=6, precision=32, batch_size=50)
    with_flips = attack(images, labels)
    monkeypatch.setattr("vea_dist.attacks.methods.vea_plus.VeaPlus.recipe_changes", {"flip": False})
    is_equal = (with_flips == attack(images, labels)).flatten(1).all(1)
    assert is_equal[~is_invariant].all()
    assert is_equal[is_invariant].sum() < is_invariant.sum() / 3


def test_it_transfers_at_least_as_well_as_ens_between_small_cnns():
    images, labels = (tensor[:200] for tensor in load_digit_images())
    successes = {}
    for method in ("ens", "vea-plus"):
        attack = Attack(Wrapped(), method=method, epsilon=32 / 255, precision=32, batch_size=200)
        successes[method] = (train_digit_cnn(1)(attack(images, labels)).argmax(1) != labels).sum()
    assert successes["vea-plus"] >= 0.9 * successes["ens"] > 40


def test_targeted_it_transfers_at_least_as_well_as_ens_between_small_cnns():
    images, labels = (tensor[:200] for tensor in load_digit_images())
    targets, successes = (labels + 1) % 10, {}
    for settings in ({"method": "ens", "steps": 15}, {"method": "vea-plus", "passes": 15}):
        attack = Attack(Wrapped(), **settings, epsilon=64 / 255, targeted=True, batch_size=200)
        predictions = train_digit_cnn(1)(attack(images, targets)).argmax(1)
        successes[settings["method"]] = (predictions == targets).sum()
    assert successes["vea-plus"] >= 0.9 * successes["ens"] > 40


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 15),
        ({"targeted": True}, 100),
        ({"target_class": 3}, 100),
        ({"targeted": True, "passes": 15}, 15),
        ({"targeted": True, "method": "ens"}, 15),  # as in stored fingerprints
    ],
)
def test_the_default_passes_depend_on_the_goal(settings, expected):
    required = {"data": "clean", "out": "out", "surrogates": ["resnet18"], "method": "vea-plus"}
    assert AttackOptions(**required | settings).passes == expected


def test_it_has_momentum_on_every_base():
    results = [
        Attack([build_vit(0), build_vit(1)], method="vea-plus", passes=3, base=base)(
            *create_batch()
        )
        for base in ("di", "mi+di")
    ]
    assert torch.equal(*results)
