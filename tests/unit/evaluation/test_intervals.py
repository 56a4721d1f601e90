"""The confidence intervals, against SciPy and against simulation."""

import numpy as np
import pytest
import scipy.stats

from vea_dist.evaluation.intervals import compute_paired_difference
from vea_dist.evaluation.metrics import compute_success_rate


@pytest.mark.parametrize(("success_count", "image_count"), [(0, 5), (5, 5), (1, 1), (37, 200)])
def test_the_asr_interval_matches_scipys_wilson_interval(success_count, image_count):
    expected = scipy.stats.binomtest(success_count, image_count).proportion_ci(method="wilson")
    actual = compute_success_rate(np.arange(image_count) < success_count).asr_interval
    assert actual == pytest.approx(tuple(expected))


def test_the_paired_interval_has_95_percent_coverage():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(2000):
        difficulty = rng.random(64)
        first, second = (difficulty + 0.2 * rng.random(64) < limit for limit in (0.7, 0.6))
        _, lower, upper = compute_paired_difference(first * 1.0, second * 1.0)
        covered_count += lower <= 0.1 <= upper
    assert 0.93 < covered_count / 2000 < 0.98
