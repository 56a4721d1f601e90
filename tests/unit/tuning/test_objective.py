"""The tuning objective and its metric."""

import pytest
import torch
from support.data import create_batch
from support.models import build_vit

from benchmarks import plain
from vea_dist import Attack
from vea_dist.attacks.criterion import Criterion
from vea_dist.tuning.objective import TransferSuccessMetric, compute_transfer_margins


def compute_metric(*batches):
    metric = TransferSuccessMetric()
    for margins in batches:
        metric.update(torch.tensor(margins))
    return metric.compute().tolist()


def test_margins_break_ties_but_never_outrank_a_success():
    assert compute_metric([1.0, -1.0, 0.0, torch.nan])[0] == 0.25
    assert compute_metric([1.0, -1.0])[1] > compute_metric([1.0, -2.0])[1]
    assert compute_metric([1e-6, 1e-6, -1e9])[1] > compute_metric([1e9, 0.0, 0.0])[1]


def test_the_metric_is_independent_of_the_partition():
    assert compute_metric([0.3, -7.1, 2.2]) == compute_metric([2.2], [], [-7.1, 0.3])


def test_margins_are_those_of_a_single_surrogate_attack_on_the_others():
    models, (images, labels) = [build_vit(seed) for seed in range(3)], create_batch()
    pixels, keys, values, progress = (images * 255).byte(), list("abc"), {"rho": 0.4}, []
    attack = Attack(models, steps=2, precision=32)
    actual = compute_transfer_margins(
        attack, 1, "mfm", values, pixels, labels, keys, progress.append
    )

    settings = {"strategies": ["mfm"], "loop": 1, "enlarge": False, "steps": 2, "precision": 32}
    single = Attack(models[1], params={"vit-1": {"mfm": values}}, **settings)
    adversarial = single.on_bytes(pixels, labels, keys) / 255
    expected = [Criterion(labels).compute_margin(model(adversarial)) for model in models[::2]]
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-4, rtol=0)
    assert sum(progress) == pytest.approx(3)


def test_margins_match_the_reference_implementation():
    models, (images, labels) = [build_vit(seed) for seed in range(3)], create_batch()
    pixels, values = (images * 255).byte(), {"s": 0.5, "xi": 0}
    attack = Attack(models, steps=2, precision=32)
    actual = compute_transfer_margins(attack, 1, "ass", values, pixels, labels, list("abc"))

    settings = {"params": [{"ass": values}], "steps": 2, "loop": 1, "q": 1}
    adversarial = plain.PlainAttack([models[1]], pixels / 255, labels, **settings).run("vea")
    expected = [Criterion(labels).compute_margin(model(adversarial)) for model in models[::2]]
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-2, rtol=0)
