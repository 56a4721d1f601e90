"""Accuracy and attack success rate (ASR), for each target model and each group of them."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from vea_dist.data.shard_index import IndexEntry
from vea_dist.evaluation.intervals import compute_wilson_interval
from vea_dist.evaluation.success import score_images
from vea_dist.storage.schemas import SuccessRate, TargetMetrics


class PairedPredictions:
    """Each target model's predictions for the clean and the adversarial images.

    Args:
        entries: The N adversarial images.
        clean: N predicted classes for each target model, in the order of `entries`.
        adversarial: The same for the adversarial images.
        targeted: Whether success requires each entry's target class.
    """

    def __init__(
        self,
        entries: Sequence[IndexEntry],
        clean: Mapping[str, list[int]],
        adversarial: Mapping[str, list[int]],
        targeted: bool,
    ) -> None:
        self.entries, self.clean, self.adversarial = entries, clean, adversarial
        self.labels = np.array([entry.label for entry in entries])
        self.target_classes = np.array([entry.target for entry in entries]) if targeted else None
        self.is_unchanged = np.array([entry.unchanged for entry in entries])

    def compute_successes(self, target: str) -> np.ma.MaskedArray:
        """Return per-image success against the model `target`, shape (N,), masked if excluded."""
        clean, adversarial = self.clean[target], self.adversarial[target]
        return score_images(self.labels, clean, adversarial, self.target_classes, self.is_unchanged)

    def compute_adversarial_accuracy(self, target: str) -> float:
        """Return the fraction of all adversarial images that `target` classifies correctly."""
        return float((self.labels == np.array(self.adversarial[target])).mean())

    def compute_metrics(self, target: str, white_box: bool, group: str) -> TargetMetrics:
        """Compute one target model's metrics.

        Args:
            target: The target model's name.
            white_box: Whether it was also a surrogate.
            group: Its architecture group, "vit" or "cnn".

        Returns:
            Its clean accuracy, its ASR and the per-image successes.
        """
        successes = self.compute_successes(target)
        is_correct = self.labels == np.array(self.clean[target])
        unchanged_count = int(self.is_unchanged.sum())
        return TargetMetrics(
            **compute_success_rate(successes.compressed()).model_dump(),
            clean_accuracy=float(is_correct.mean()),
            asr_on_correct=compute_success_rate(successes[is_correct].compressed()).asr,
            white_box=white_box,
            group=group,
            successes="".join(successes.astype(int).astype(str).filled("-")),
            n_in_target_class=len(successes) - successes.count() - unchanged_count,
            n_unchanged=unchanged_count,
        )


def compute_success_rate(successes: NDArray[np.bool_] | NDArray[np.float64]) -> SuccessRate:
    """Compute the ASR with its Wilson interval, which is conservative for a mean of models.

    Args:
        successes: Each image's success, or its mean over target models, shape (N,).

    Returns:
        The rate; its `asr` is None if N is 0.
    """
    if len(successes) == 0:
        return SuccessRate(n=0, asr=None, asr_interval=(0, 1))
    image_count, fraction = len(successes), float(successes.mean())
    return SuccessRate(
        n=image_count, asr=fraction, asr_interval=compute_wilson_interval(fraction, image_count)
    )


def decode_successes(target_metrics: Sequence[TargetMetrics]) -> np.ma.MaskedArray:
    """Decode stored per-image successes.

    Args:
        target_metrics: The metrics of T target models on the same N images.

    Returns:
        Zeros and ones, shape (T, N), masked where an image is excluded.
    """
    characters = np.array([list(metrics.successes) for metrics in target_metrics])
    return np.ma.array(characters == "1", mask=characters == "-", dtype=float)


def compute_group_rates(target_metrics: Mapping[str, TargetMetrics]) -> dict[str, SuccessRate]:
    """Compute the mean ASR over the black-box target models.

    Args:
        target_metrics: The metrics by target model name.

    Returns:
        The rate of each non-empty group among "vit", "cnn" and "all".
    """
    black_box = [metrics for metrics in target_metrics.values() if not metrics.white_box]
    groups = {
        name: [metrics for metrics in black_box if metrics.group == name] for name in ("vit", "cnn")
    }
    return {
        name: compute_success_rate(decode_successes(members).mean(0).compressed())
        for name, members in (groups | {"all": black_box}).items()
        if members
    }
