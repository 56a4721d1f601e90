"""The loss and its gradient at any confidence."""

import mpmath
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from support.data import create_batch
from support.models import build_vit, get_short_settings
from torch import nn

from vea_dist import Attack
from vea_dist.attacks.criterion import Criterion
from vea_dist.attacks.methods import METHODS

EPSILON = 8 / 255


class ScaledLogits(nn.Module):
    def __init__(self, model, scale):
        super().__init__()
        self.model, self.scale = model, scale

    def forward(self, images):
        return self.model(images) * self.scale


def build_linear_model(image, margin, seed):
    """Return a two-class linear model whose class 0 leads by `margin` on `image`."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(image.numel(), 2)).requires_grad_(False)
    model[1].bias[0] += margin + model(image).diff().item()
    return model


def get_margin_gradient(model):
    return model[1].weight.diff(dim=0).view(1, 3, 32, 32).double()


@pytest.fixture
def image():
    return create_batch(1)[0] * 0.8 + 0.1


@pytest.mark.parametrize("margin", [-1e4, -25, -1, 0, 1, 17, 29.9, 30.1, 120, 1e4])
def test_log_loss_is_exact(margin):
    logits = torch.tensor([[margin, 0.0, -1.0]])
    expected = mpmath.log(mpmath.log1p(mpmath.exp(-margin) + mpmath.exp(-1 - margin)))
    actual = Criterion(torch.tensor([0])).compute_log_loss(logits).item()
    assert actual == pytest.approx(float(expected), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("margin", [20, 5000])
@pytest.mark.parametrize("method", ["ens", "svre", "adaea", "smer"])
def test_one_step_on_a_linear_model_is_the_closed_form(image, method, margin, targeted):
    model = build_linear_model(image, margin, seed=1)
    attack = Attack(model, method=method, steps=1, epsilon=EPSILON, targeted=targeted, precision=32)
    expected = image + (-1 if targeted else 1) * EPSILON * get_margin_gradient(model).sign()
    torch.testing.assert_close(attack(image, [0]), expected.float())


@pytest.mark.parametrize(
    ("settings", "second_weight"),
    [
        ({"method": "ens"}, mpmath.exp(-1)),  # the gradients' factors are exp(-margin)
        ({"strategies": [], "enlarge": False}, mpmath.exp(1)),  # times loss ** -2
        ({"strategies": [], "enlarge": False, "targeted": True}, mpmath.exp(-3)),  # or loss ** 2
    ],
)
def test_saturated_surrogates_keep_their_relative_weights(image, settings, second_weight):
    models = [build_linear_model(image, 300 + index, seed=index) for index in range(2)]
    first, second = map(get_margin_gradient, models)
    expected = (first + float(second_weight) * second).sign() * (
        -1 if "targeted" in settings else 1
    )
    actual = Attack(models, **settings, steps=1, epsilon=EPSILON, precision=32)(image, [0])
    assert ((actual - image).sign() == expected).float().mean() > 0.995


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_makes_progress_on_a_saturated_ensemble(method, targeted):
    models, (images, labels) = (
        [ScaledLogits(build_vit(seed), 1000) for seed in range(2)],
        create_batch(4),
    )
    labels = labels if targeted else models[0](images).argmax(1)
    settings = get_short_settings(method, 2, 4) | {"targeted": targeted, "precision": 32}
    adversarial, criterion = Attack(models, **settings)(images, labels), Criterion(labels, targeted)
    before, after = (
        sum(criterion.compute_margin(model(inputs)).sum() for model in models)
        for inputs in (images, adversarial)
    )
    assert after > before


@pytest.fixture(scope="module")
def digits():
    """Return two CNNs trained to saturation, with 200 held-out images and their labels."""
    dataset = load_digits()
    images = torch.tensor(dataset.images, dtype=torch.float32)[:, None].repeat(1, 3, 1, 1) / 16
    labels, models = torch.tensor(dataset.target), []
    for seed in range(2):
        torch.manual_seed(seed)
        layers = nn.Conv2d(3, 12, 3), nn.ReLU(), nn.Conv2d(12, 12, 3), nn.ReLU(), nn.Flatten()
        models.append(nn.Sequential(*layers, nn.Linear(192, 10)))
        optimizer = torch.optim.Adam(models[-1].parameters(), 0.01)
        for indices in torch.randint(200, len(images), (500, 64)):
            optimizer.zero_grad()
            F.cross_entropy(models[-1](images[indices]), labels[indices]).backward()
            optimizer.step()
    return models, images[:200], labels[:200]


@pytest.mark.parametrize(
    ("method", "targeted"), [("ens", False), ("ens", True), ("svre", True), ("smer", False)]
)
def test_scaling_the_logits_does_not_weaken_transfer(digits, method, targeted):
    (surrogate, target), images, labels = digits
    assert (-Criterion(labels).compute_margin(surrogate(images))).median() > 10
    labels, rates = (labels + 1) % 10 if targeted else labels, []
    for scale in (1, 100):
        settings = {"method": method, "epsilon": 0.15 + 0.15 * targeted, "targeted": targeted}
        attack = Attack(ScaledLogits(surrogate, scale), **settings, batch_size=200, precision=32)
        margins = Criterion(labels, targeted).compute_margin(target(attack(images, labels)))
        rates.append((margins > 0).float().mean().item())
    assert min(rates) > max(0.3, rates[0] - 0.05)
