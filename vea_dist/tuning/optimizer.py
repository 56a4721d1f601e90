"""Bayesian optimisation of one strategy's parameters, resumable from its past trials."""

import warnings
from collections.abc import Sequence

import numpy as np
from skopt import Optimizer
from skopt.space import Real
from skopt.utils import cook_estimator

from vea_dist import rng
from vea_dist.options.attack import DEFAULT_AUGMENTATION_PARAMS
from vea_dist.storage.schemas import ParameterValues, Trial

RANDOM_TRIAL_COUNT = 10  # gp_minimize's default


class BayesianOptimizer:
    """`skopt.gp_minimize` with its defaults, one trial at a time and for any number of trials.

    Args:
        strategy: The augmentation whose parameters are searched, each in [0, 1].
        trial_count: The number of trials in the whole search.
        past_trials: The finished trials, which are replayed to restore the optimiser's state.
        *rng_key: Seeds the search.
    """

    def __init__(
        self, strategy: str, trial_count: int, past_trials: Sequence[Trial], *rng_key: rng.Key
    ) -> None:
        self.parameter_names = list(DEFAULT_AUGMENTATION_PARAMS[strategy])
        space = [Real(0.0, 1.0) for _ in self.parameter_names]  # (0, 1) would be the two integers
        random_state = np.random.RandomState(rng.derive_seed(*rng_key, strategy) % 2**32)
        # skopt's own estimator gets an `n_jobs` that scikit-learn 1.10 rejects.
        estimator = cook_estimator("GP", space, random_state=random_state.randint(2**31 - 1))
        initial_count = min(RANDOM_TRIAL_COUNT, -(-trial_count // 2))
        self._optimizer = Optimizer(
            space, estimator, n_initial_points=initial_count, random_state=random_state
        )
        self._pending_trial: Trial | None = None
        for trial in past_trials:
            self.ask()  # which advances the random state
            self.tell(trial)

    def ask(self) -> ParameterValues:
        """Return the parameter values of the next trial."""
        # skopt warns about its estimator's convergence, and about duplicate points.
        with warnings.catch_warnings(action="ignore"):
            if trial := self._pending_trial:
                point = [trial.values[name] for name in self.parameter_names]
                self._optimizer.tell(point, -trial.score)
            self._pending_trial = None
            return dict(zip(self.parameter_names, map(float, self._optimizer.ask()), strict=True))

    def tell(self, trial: Trial) -> None:
        """Record a trial's result. The next `ask` fits it, so the last trial costs no fit."""
        self._pending_trial = trial
