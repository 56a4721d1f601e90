"""Measure the perturbation on the stored pixels, and check it against a budget."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from vea_dist.attacks.constraints import CONSTRAINTS
from vea_dist.data.paired_dataset import PairedDataset
from vea_dist.data.shard_index import IndexEntry
from vea_dist.epsilon import floor_epsilon, format_labelled_epsilon
from vea_dist.errors import InputError
from vea_dist.options.groups import BudgetOptions
from vea_dist.progress import ProgressReporter
from vea_dist.storage.schemas import Budget, Perturbation


class ImageDistance(NamedTuple):
    """The distance between two images, for pixels in [0, 1]."""

    linf: float
    l2: float
    psnr: float | None  # peak signal-to-noise ratio in dB; None for identical images


def get_declared_budget(options: BudgetOptions) -> Budget | None:
    """Return the effective budget that `options` declare, or None if they have no epsilon."""
    if options.epsilon is None:
        return None
    return Budget(norm=options.norm, epsilon=floor_epsilon(options.norm, options.epsilon))


def measure_distances(
    pairs: PairedDataset, budgets: Sequence[Budget], entries: Sequence[IndexEntry]
) -> list[ImageDistance]:
    """Measure each adversarial image's distance from its clean image.

    Args:
        pairs: The clean and the adversarial images.
        budgets: The budgets that every image must be within.
        entries: The adversarial entries to measure, in stored order.

    Returns:
        One distance for each entry.

    Raises:
        InputError: If a pair differs in size, or an image exceeds a budget.
    """
    distances = []
    with ProgressReporter("measure", len(entries)) as progress:
        for name, clean, adversarial in pairs.read(entries):
            levels = adversarial.astype(np.int16) - clean
            l2 = math.sqrt(np.square(levels, dtype=np.int32).sum(dtype=np.int64)) / 255
            psnr = 10 * math.log10(levels.size / l2**2) if l2 else None
            distances.append(ImageDistance(int(np.abs(levels).max()) / 255, l2, psnr))
            for budget in budgets:
                constraint = CONSTRAINTS[budget.norm](budget.epsilon)
                if constraint.is_violated(torch.from_numpy(levels)[None]):
                    bound = format_labelled_epsilon(budget.norm, budget.epsilon)
                    raise InputError(
                        f"{name} is farther than {bound} from "
                        f"its clean image: L-infinity {distances[-1].linf * 255:.0f}/255, "
                        f"L2 {l2:.6g}."
                    )
            progress.advance(1)
    return distances


def summarize_distances(distances: Sequence[ImageDistance]) -> Perturbation:
    """Aggregate per-image distances.

    Args:
        distances: At least one distance.

    Returns:
        The summary. Identical images have an infinite PSNR, so `mean_psnr` excludes them.
    """
    psnrs = [distance.psnr for distance in distances if distance.psnr is not None]
    return Perturbation(
        max_linf=max(distance.linf for distance in distances),
        mean_l2=fmean(distance.l2 for distance in distances),
        mean_psnr=fmean(psnrs) if psnrs else None,
    )
