"""The interface of `Attack`: its inputs, settings and results."""

import copy
import random

import numpy as np
import pytest
import torch
from support.data import create_batch
from support.models import Brightness, build_cnn, build_vit, get_short_settings
from torch import nn

from vea_dist import Attack, InputError
from vea_dist.attacks.attack import _find_device
from vea_dist.models.classifier import Classifier
from vea_dist.options.attack import DEFAULT_AUGMENTATION_PARAMS, AttackKeywords, AttackSettings


def create_attack(models=None, **settings):
    return Attack(
        models or [build_vit(0), build_vit(1)], **{"steps": 2, "precision": 32} | settings
    )


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_result_is_independent_of_the_callers_autograd_mode(mode):
    expected = create_attack(base="di")(*create_batch())
    with mode():
        result = create_attack(base="di")(*create_batch())
    assert torch.equal(result, expected)
    assert not result.requires_grad


@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_models_tensors_and_random_state_are_unchanged(precision):
    models, (images, labels) = [build_vit().train(), build_vit(1)], create_batch()
    before, pixels = copy.deepcopy(models), images.clone()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    create_attack(models, base="mi+di", precision=precision)(images.requires_grad_(), labels)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()
    assert torch.equal(images, pixels)
    assert images.grad is None
    for model, original in zip(models, before, strict=True):
        assert (str(model), model.training) == (str(original), original.training)
        for weight, original_weight in zip(model.parameters(), original.parameters(), strict=True):
            assert torch.equal(weight, original_weight)
            assert (weight.requires_grad, weight.grad) == (True, None)


def test_a_model_in_training_mode_is_attacked_in_eval_mode():
    model = build_cnn().train()
    assert torch.equal(
        create_attack([model], method="ens")(*create_batch()),
        create_attack([build_cnn()], method="ens")(*create_batch()),
    )
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_are_attacked_in_float32(dtype):
    model, (images, labels) = build_vit().to(dtype), create_batch()
    result = create_attack([model])(images.to(dtype), labels)
    assert next(model.parameters()).dtype == dtype
    assert torch.equal(result, create_attack([model.float()])(images.to(dtype).float(), labels))


def test_strided_images_and_listed_labels():
    images, labels = create_batch()
    strided = images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    assert torch.equal(
        create_attack(base="di")(strided, labels.tolist()), create_attack(base="di")(images, labels)
    )


def test_an_empty_batch_gives_an_empty_batch():
    assert create_attack()(torch.empty(0, 3, 32, 32), []).shape == (0, 3, 32, 32)


def test_epsilon_zero_gives_the_clean_images():
    images, labels = create_batch()
    result = create_attack(epsilon=0)(images, labels)
    assert torch.equal(result, images)
    assert result.data_ptr() != images.data_ptr()


def test_the_attack_runs_on_the_accelerator_that_holds_any_model():
    assert _find_device([build_vit(), build_vit(1).to("meta")]).type == "meta"


def test_surrogates_of_different_sizes_work_together():
    large = Classifier(Brightness(size=48), name="large", size=(48, 48))
    images, labels = create_batch()
    together = create_attack([build_vit(), large], method="ens")(images, labels)
    assert together.shape == images.shape
    assert not torch.equal(together, create_attack([build_vit()], method="ens")(images, labels))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images, labels: (images * 255, labels), "divide by 255"),
        (lambda images, labels: ((images * 255).byte(), labels), "divide by 255"),
        (lambda images, labels: ((images - 0.5) / 0.2, labels), "normalised"),
        (lambda images, labels: (images[0], labels), r"of shape \(B, 3, H, W\)"),
        (lambda images, labels: (images.permute(0, 2, 3, 1), labels), r"of shape \(B, 3, H, W\)"),
        (lambda images, labels: (images * torch.nan, labels), "NaN"),
        (lambda images, labels: (images.where(images < 0.99, torch.nan), labels), "NaN"),
        (lambda images, labels: (images.where(images < 0.99, torch.inf), labels), "infinite"),
        (lambda images, labels: (images, labels[:2]), "each of the 3 images"),
        (lambda images, labels: (images, labels.float()), "one integer"),
        (lambda images, labels: (images, [0, 1, 10]), "label 10 is out of range"),
        (lambda images, labels: (images, [0, 1, -100]), "label -100 is out of range"),
    ],
)
def test_invalid_tensors_are_rejected(change, message):
    with pytest.raises(InputError, match=message):
        create_attack()(*change(*create_batch()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epsilon": 16}, "16/255"),
        ({"epsilon": -0.1}, "at least 0"),
        ({"epsilon": float("nan")}, "finite"),
        ({"norm": "l2"}, "needs an epsilon"),
        ({"steps": 0}, "at least 1"),
        ({"steps": 2.5}, "steps must be an integer"),
        ({"epsilon": "eight"}, "epsilon must be a number"),
        ({"method": "smear"}, "Did you mean 'smer'"),
        ({"base": "mi+ni"}, "'ni' is not one of"),
        ({"epsilom": 0.1}, "Did you mean 'epsilon'"),
        ({"precision": 16}, "precision"),
        (
            {
                "params": {
                    "other": DEFAULT_AUGMENTATION_PARAMS,
                    "models": DEFAULT_AUGMENTATION_PARAMS,
                }
            },
            "tuned for other, models, not for vit-0",
        ),
        (
            {"params": {"vit-0": DEFAULT_AUGMENTATION_PARAMS, "vit-1": {}}},
            "mhd.tau of vit-1 is missing",
        ),
        (
            {"params": {"vit-0": DEFAULT_AUGMENTATION_PARAMS | {"mfm": {"rho": 2}}}},
            "mfm.rho of vit-0 is out of range",
        ),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        create_attack(**settings)


def test_surrogates_must_have_the_same_classes():
    with pytest.raises(InputError, match="vit-0 has 10, vit-1 has 11"):
        create_attack([build_vit(), build_vit(1, classes=11)])(*create_batch())


def test_params_reach_models_without_names_in_order():
    params = {
        "vit-0": DEFAULT_AUGMENTATION_PARAMS,
        "vit-1": DEFAULT_AUGMENTATION_PARAMS | {"mfm": {"rho": 0.9}},
    }
    unnamed = [nn.Sequential(build_vit(0)), nn.Sequential(build_vit(1))]
    result = create_attack(unnamed, params=params)(*create_batch())
    assert torch.equal(
        result,
        create_attack(dict(zip(params, unnamed, strict=True)), params=params)(*create_batch()),
    )
    assert not torch.equal(result, create_attack(unnamed)(*create_batch()))


class InvalidGradientModel(nn.Module):
    """Its gradient is `factor` times the true one for images that are nearly black."""

    def __init__(self, factor):
        super().__init__()
        self.inner, self.factor = build_vit(), factor

    def forward(self, images):
        if images.requires_grad:
            images, is_dark = images.clone(), images.mean((1, 2, 3), keepdim=True) < 0.2
            images.register_hook(lambda gradient: gradient.where(~is_dark, gradient * self.factor))
        return self.inner(images)


@pytest.mark.parametrize("method", ["ens", "vea", "svre", "adaea", "smer", "vea-plus"])
@pytest.mark.parametrize(("factor", "cause"), [(0, "zero"), (torch.nan, "not finite")])
def test_a_zero_or_non_finite_gradient_is_an_error_that_names_the_image(method, factor, cause):
    images, labels = create_batch()
    images[1] *= 0.1
    with pytest.raises(InputError, match=f"gradient is {cause} for image 1,"):
        Attack([InvalidGradientModel(factor)], **get_short_settings(method, 1, 1), precision=32)(
            images, labels
        )


def test_run_returns_failures_and_reports_progress():
    pixels, labels = (create_batch()[0] * 255).byte(), [0, 1, 2]
    pixels[1] //= 10
    attack, progress = (
        create_attack([InvalidGradientModel(torch.inf)], method="ens", batch_size=2),
        [],
    )
    result = attack.run_on_bytes(pixels, labels, list("abc"), on_progress=progress.append)
    assert result.failures == {1: "gradient is not finite"}
    assert (result.images == pixels).flatten(1).all(1).tolist() == [False, True, False]
    assert progress == [1, 1, 0.5, 0.5]


def test_each_result_has_its_own_stats():
    attack, (images, labels) = create_attack(method="ens"), create_batch()
    first, second = attack.run(images, labels).stats, attack.run(images[:1], labels[:1]).stats
    assert (first.image_count, second.image_count) == (3, 1)
    clean_loss = nn.functional.cross_entropy(build_vit(1)(images), labels).item()
    assert len(first.get_loss_curve(1)) == 2
    assert first.get_loss_curve(1)[0] == pytest.approx(clean_loss, rel=1e-4)


def test_compute_logits_stacks_the_surrogates():
    images = create_batch()[0]
    expected = torch.stack([build_vit(seed)(images) for seed in range(2)])
    attack = create_attack(batch_size=2)
    torch.testing.assert_close(attack.compute_logits(images), expected, atol=1e-4, rtol=0)
    assert torch.equal(attack.predict(images), expected.softmax(2).mean(0).argmax(1))


def test_epsilon_can_be_a_fraction():
    assert create_attack(epsilon="8/255").constraint.epsilon == 8 / 255


def test_the_declared_keywords_are_the_settings():
    assert AttackKeywords.__optional_keys__ == AttackSettings.get_names()
