"""The perturbation budget that 8-bit pixels allow."""

import math


def count_intensity_levels(epsilon: float) -> int:
    """Return the largest change in 8-bit intensity levels within an L-infinity `epsilon`."""
    return math.floor(epsilon * 255 + 1e-9)  # k / 255 * 255 can fall just short of k


def floor_epsilon(norm: str, epsilon: float) -> float:
    """Return the effective budget: under `linf`, a whole number of intensity levels over 255."""
    return count_intensity_levels(epsilon) / 255 if norm == "linf" else epsilon


def format_epsilon(norm: str, epsilon: float) -> str:
    """Format `epsilon` in intensity levels over 255 under `linf`, and otherwise as a number."""
    return f"{epsilon * 255:.4g}/255" if norm == "linf" and epsilon else f"{epsilon:g}"


def format_budget(norm: str, epsilon: float) -> str:
    """Format `epsilon` for a sentence, in which a bare L2 number would be unclear."""
    return "L2 distance " * (norm == "l2") + format_epsilon(norm, epsilon)


def format_labelled_epsilon(norm: str, epsilon: float) -> str:
    """Format `epsilon` for a title, such as "epsilon 8/255" or "L2 epsilon 3"."""
    return f"{'L2 ' * (norm == 'l2')}epsilon {format_epsilon(norm, epsilon)}"
