"""The estimate of a run's time."""

import pytest
from support.data import create_batch
from support.models import SURROGATES, build_vit, get_short_settings

from vea_dist import Attack
from vea_dist.attacks.methods import METHODS
from vea_dist.pipeline import time_estimate


@pytest.mark.parametrize("method", METHODS)
def test_predicted_passes_are_those_that_the_attack_counts(method):
    attack = Attack([build_vit(1), build_vit(2)], **get_short_settings(method))
    stats = attack.run(*create_batch(1)).stats
    counted = (sum(stats.get_pass_counts(0)) + sum(stats.get_pass_counts(1))) / 2
    assert time_estimate.count_passes_per_image(attack.settings, 2) == pytest.approx(counted, 0.1)


def test_tuning_is_estimated_with_its_quicker_choices(vea, clean, monkeypatch):
    monkeypatch.setattr(time_estimate, "MIN_FLOPS", 1)
    monkeypatch.setattr(time_estimate, "_time_pass", lambda *_: 60.0)
    options = {"data": clean, "surrogates": SURROGATES, "targets": "one", "out": "out"}
    options |= {"stages": "tune", "n_calls": 1, "sample_size": 1, "steps": 1}
    # 2 surrogates, 3 trials for each, and 3 passes in a trial.
    assert "Estimated time: 18 min.\nTuning takes 18 min of it. Quicker:" in vea("run", **options)
    assert "Estimated" not in vea("run", **options)
