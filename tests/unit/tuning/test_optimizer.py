"""The resumable Bayesian optimiser, against `skopt.gp_minimize`."""

import warnings
from unittest import mock

import pytest
import skopt

from vea_dist import rng
from vea_dist.storage.schemas import Trial
from vea_dist.tuning.optimizer import BayesianOptimizer


def compute_loss(point):
    return (point[0] - 0.3) ** 2


def run_trials(optimizer, count):
    trials = []
    for _ in range(count):
        values = optimizer.ask()
        trials.append(Trial(values=values, success=0, score=-compute_loss([values["tau"]])))
        optimizer.tell(trials[-1])
    return trials


def test_the_trials_match_gp_minimize():
    actual = [trial.values["tau"] for trial in run_trials(BayesianOptimizer("mhd", 50, [], 0), 12)]
    assert actual[10] == pytest.approx(0.3, abs=0.02)  # the first trial that is not random
    with warnings.catch_warnings(action="ignore"):
        seed = rng.derive_seed(0, "mhd") % 2**32
        expected = skopt.gp_minimize(compute_loss, [(0.0, 1.0)], n_calls=12, random_state=seed)
    assert actual == pytest.approx([tau for (tau,) in expected.x_iters], abs=1e-4)


def test_replaying_past_trials_restores_the_state():
    expected = run_trials(BayesianOptimizer("mhd", 4, [], 0), 4)
    assert run_trials(BayesianOptimizer("mhd", 4, expected[:3], 0), 1) == expected[3:]


def test_no_model_is_fitted_after_the_last_trial():
    tell = skopt.Optimizer.tell
    with mock.patch.object(skopt.Optimizer, "tell", autospec=True, side_effect=tell) as spy:
        run_trials(BayesianOptimizer("mhd", 2, [], 0), 2)
    assert spy.call_count == 1
