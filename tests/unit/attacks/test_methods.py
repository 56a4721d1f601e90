"""Properties of every built-in method, and the effect of each option."""

import pytest
import torch
import torch.nn.functional as F
from support.data import create_batch
from support.models import build_vit, get_short_settings

from vea_dist import Attack
from vea_dist.attacks.methods import METHODS
from vea_dist.options.methods import METHOD_OPTIONS

EPSILON = {"linf": 8 / 255, "l2": 1.5}


@pytest.fixture(scope="module")
def models():
    return [build_vit(seed).double().requires_grad_(False) for seed in range(3)]


@pytest.mark.parametrize(
    ("base", "norm", "targeted"), [("i", "linf", True), ("mi+di+ti", "l2", False)]
)
@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("noise", "pgd")])
def test_budget_loss_and_independence_of_the_batch(models, method, base, norm, targeted):
    images, labels = create_batch(dtype=torch.float64)
    settings = get_short_settings(method, 2, 6) | {"base": base, "norm": norm, "targeted": targeted}
    attack = Attack(models[:2], epsilon=EPSILON[norm], precision=64, **settings)
    adversarial = attack(images, labels)

    lengths = (adversarial - images).flatten(1).norm(p={"linf": torch.inf, "l2": 2}[norm], dim=1)
    assert (lengths <= EPSILON[norm] + 1e-12).all()
    assert 0 <= adversarial.min() <= adversarial.max() <= 1

    before, after = (
        sum(F.cross_entropy(model(inputs), labels) for model in models[:2])
        for inputs in (images, adversarial)
    )
    assert after < before if targeted else after > before
    torch.testing.assert_close(
        attack(images[1:2], labels[1:2]), adversarial[1:2], atol=1e-9, rtol=0
    )


def test_vea_with_everything_off_is_ens(models):
    images, labels = create_batch(dtype=torch.float64)
    disabled = Attack(models, strategies=[], reweight=False, enlarge=False, precision=64)
    assert torch.equal(
        disabled(images, labels), Attack(models, method="ens", precision=64)(images, labels)
    )


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"loop": 1},
        {"q": 2},
        {"b": 5},
        {"reweight": False},
        {"enlarge": False},
        {"base": "i"},
        {"strategies": ["mhd", "ass"]},
        {"strategies": ["ass", "mfm"]},
        {"method": "ens", "fuse": "logits"},
    ],
    ids=str,
)
def test_each_option_changes_the_result(models, change):
    images, labels = create_batch()
    default = Attack(models[:2], steps=2, precision=32, method=change.get("method", "vea"))
    assert not torch.equal(
        default(images, labels), Attack(models[:2], steps=2, precision=32, **change)(images, labels)
    )


@pytest.mark.parametrize(
    ("method", "passes"),
    [
        ("ens", (2, 2)),
        ("vea", (6, 6)),
        ("adaea", (6, 4)),
        ("smer", (16, 8)),
        ("vea-plus", (3, 3)),
    ],
)
def test_passes_are_counted(models, method, passes):
    attack = Attack(models[:2], **get_short_settings(method, 2, 3), batch_size=2)
    stats = attack.run(*create_batch()).stats
    assert stats.get_pass_counts(0) == stats.get_pass_counts(1) == passes


def test_peak_activation_count_is_independent_of_loop(models):
    class SavedTensor:
        live_count = peak_count = 0

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            SavedTensor.live_count += 1
            SavedTensor.peak_count = max(SavedTensor.peak_count, SavedTensor.live_count)

        def __del__(self):
            SavedTensor.live_count -= 1

    peaks = []
    for loop in (1, 4):
        SavedTensor.peak_count = 0
        with torch.autograd.graph.saved_tensors_hooks(SavedTensor, lambda saved: saved.tensor):
            Attack(models, loop=loop, steps=2, strategies=["ass"], batch_size=3)(*create_batch())
        peaks.append(SavedTensor.peak_count)
    assert peaks[0] == peaks[1] > 0


@pytest.mark.parametrize("method", METHOD_OPTIONS)
def test_each_builtin_method_declares_its_options_and_version(models, method):
    assert METHODS[method].options_class is METHOD_OPTIONS[method]
    assert Attack(models[0], method=method.upper()).describe_method() == {
        "method": method,
        "method_version": 2 if method == "vea-plus" else 1,
        "method_arguments": None,
        "method_source": None,
    }
