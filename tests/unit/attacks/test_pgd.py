"""`pgd` against a plain 100-step PGD, and `noise`."""

import pytest
import torch
import torch.nn.functional as F
from support.digits import Wrapped, load_digit_images, train_digit_cnn

from vea_dist import Attack, InputError
from vea_dist.options.groups import ModelOptions
from vea_dist.options.model import ModelSpec
from vea_dist.pipeline.model_cache import ModelCache

IMAGES, LABELS = (tensor[:100] for tensor in load_digit_images())
PIXELS, KEYS = (IMAGES * 255).round().byte(), [str(index) for index in range(100)]
BUDGETS = [("linf", 24 / 255), ("l2", 1.0)]


def run_plain_pgd(model, classes, norm, epsilon, sign=1):
    images = IMAGES.clone()
    for _ in range(100):
        loss = sign * F.cross_entropy(model(images.requires_grad_()), classes)
        (gradient,) = torch.autograd.grad(loss, images)
        perturbation = images.detach() - IMAGES
        if norm == "linf":
            perturbation = (perturbation + epsilon / 10 * gradient.sign()).clamp(-epsilon, epsilon)
        else:
            step = epsilon / 10 * F.normalize(gradient.flatten(1), eps=1e-30).view_as(gradient)
            perturbation = (perturbation + step).renorm(2, 0, epsilon)
        images = (IMAGES + perturbation).clamp(0, 1)
    return images


def run_pgd(model, classes=LABELS, **settings):
    settings = {"method": "pgd", "precision": 32, "batch_size": 100} | settings
    return Attack(model, **settings).run_on_bytes(PIXELS, classes, KEYS)


def count_predictions(model, images, classes):
    return int((model(images).argmax(1) == classes).sum())


@pytest.mark.parametrize("class_count", [2, 10])
@pytest.mark.parametrize(("norm", "epsilon"), BUDGETS)
def test_pgd_is_as_strong_as_plain_pgd(norm, epsilon, class_count):
    model, labels = train_digit_cnn(0, class_count), LABELS % class_count
    expected = count_predictions(model, run_plain_pgd(model, labels, norm, epsilon), labels)
    result = run_pgd(model, labels, norm=norm, epsilon=epsilon)
    assert 5 < expected < count_predictions(model, IMAGES, labels) - 10
    assert count_predictions(model, result.images / 255, labels) <= expected + 1


@pytest.mark.parametrize(("norm", "epsilon"), BUDGETS)
def test_targeted_pgd_is_as_strong_as_plain_pgd(norm, epsilon):
    model, targets = train_digit_cnn(), (LABELS + 1) % 10
    plain = run_plain_pgd(model, targets, norm, 1.5 * epsilon, sign=-1)
    result = run_pgd(model, targets, norm=norm, epsilon=1.5 * epsilon, targeted=True)
    expected = count_predictions(model, plain, targets)
    assert count_predictions(model, result.images / 255, targets) >= expected - 1 > 10


def test_pgd_does_not_saturate():
    confident = Wrapped(postprocess=lambda logits: 1000 * logits)
    expected, actual = (
        count_predictions(model, run_pgd(model, epsilon=24 / 255).images / 255, LABELS)
        for model in (train_digit_cnn(), confident)
    )
    assert actual <= expected + 1


def test_early_stop_saves_passes_and_no_success():
    model = train_digit_cnn()
    full, early = (run_pgd(model, epsilon=40 / 255, early_stop=stop) for stop in (False, True))
    assert full.stats.get_pass_counts(0) == (102, 100)
    assert early.stats.get_pass_counts(0)[1] < 40
    is_correct = [model(result.images / 255).argmax(1) == LABELS for result in (full, early)]
    assert torch.equal(*is_correct)


@pytest.mark.parametrize("settings", [{"method": "noise"}, {"steps": 5, "early_stop": True}])
def test_an_image_does_not_depend_on_its_batch(settings):
    first, second = (run_pgd(train_digit_cnn(), batch_size=size, **settings) for size in (100, 33))
    assert torch.equal(first.images, second.images)
    assert not torch.equal(first.images, run_pgd(train_digit_cnn(), seed=1, **settings).images)


def test_a_zero_gradient_is_a_failure_and_not_a_result():
    with pytest.raises(InputError, match="gradient is zero"):
        run_pgd(Wrapped(torch.round), steps=2).get_images_or_raise()


def test_a_randomised_model_gets_a_mean_gradient():
    model = Wrapped(lambda images: images + 0.1 * torch.randn_like(images))
    attack = Attack(model, method="pgd", steps=2, restarts=1)
    assert attack.run(IMAGES[:2], LABELS[:2]).stats.get_pass_counts(0) == (24, 16)


@pytest.mark.parametrize("defence", ["bit-depth:3", "jpeg:90", "resize-pad:25"])
def test_pgd_attacks_through_a_defence(defence):
    cache = ModelCache(ModelOptions(models={"cnn": ModelSpec(instance=train_digit_cnn())}))
    name, cpu = f"cnn+{defence}", torch.device("cpu")
    target = cache.create_targets([name], 8, cpu)[name]
    attack = Attack(cache.load(name), method="pgd", epsilon=48 / 255, steps=5, restarts=1)
    pixels, labels, keys = PIXELS[:16], LABELS[:16], KEYS[:16]
    before, after = (
        int((target.compute_logits(batch, keys).argmax(1) == labels).sum())
        for batch in (pixels, attack.on_bytes(pixels, labels, keys))
    )
    assert before >= 9
    assert after <= before // 3


@pytest.mark.parametrize(("norm", "order"), [("linf", torch.inf), ("l2", 2)])
def test_noise_uses_the_full_budget_and_no_model(norm, order):
    images = torch.full((4, 3, 8, 8), 0.5)
    result = Attack(train_digit_cnn(), method="noise", norm=norm, epsilon=0.25).run(
        images, LABELS[:4], KEYS[:4]
    )
    perturbations = (result.images - images).flatten(1)
    torch.testing.assert_close(perturbations.norm(order, dim=1), torch.full((4,), 0.25))
    assert abs(perturbations.sign().mean()) < 0.15
    assert not torch.equal(perturbations[0], perturbations[1])
    assert result.stats.get_pass_counts(0) == (0, 0)
