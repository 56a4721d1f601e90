"""95% confidence intervals for a proportion, and for a paired difference of proportions."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Z = NormalDist().inv_cdf(0.975)  # the critical value of a two-sided 95% interval


def compute_wilson_interval(fraction: float, n: int) -> tuple[float, float]:
    """Compute the Wilson score interval.

    Args:
        fraction: The observed proportion.
        n: The sample size, at least 1.

    Returns:
        The lower and upper bounds.
    """
    centre = (fraction + Z**2 / (2 * n)) / (1 + Z**2 / n)
    margin = Z * math.sqrt(fraction * (1 - fraction) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return min(fraction, max(0, centre - margin)), max(fraction, min(1, centre + margin))


def compute_paired_difference(
    first: NDArray[np.float64], second: NDArray[np.float64]
) -> tuple[float, float, float]:
    """Compute the mean of `first - second` with its interval.

    A pseudo-count of 0.5 is added to each cell of the paired table (Agresti and Min, 2005), so
    that two runs that agree on a small sample do not get an interval of zero width.

    Args:
        first: One run's per-image success in [0, 1], shape (N,).
        second: The other run's success on the same images, shape (N,).

    Returns:
        The mean difference, its lower bound and its upper bound.
    """
    differences = first - second
    n = len(differences) + 2
    centre = differences.sum() / n
    margin = Z * math.sqrt(((differences**2).sum() + 1) / n - centre**2) / math.sqrt(n)
    return float(differences.mean()), max(-1.0, centre - margin), min(1.0, centre + margin)
