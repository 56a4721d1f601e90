"""The accuracy of one target under each of an audit's attacks, and under the worst of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from vea_dist.evaluation.intervals import compute_wilson_interval
from vea_dist.storage.audit_schemas import ClassMetrics, EpsilonMetrics

type AttackKind = Literal["noise", "transfer", "white_box"]
type Mask = NDArray[np.bool_]


@dataclass
class RobustnessCurves:
    """Which of N images one target still classifies correctly, as epsilon grows.

    Attributes:
        is_correct: On the clean images, shape (N,).
        correct_masks: For each kind of attack that applies, one mask for each finished epsilon.
            An image that is misclassified stays so, since a larger budget allows the same change.
        unconverged_counts: For each epsilon that pgd ran at, the unconverged image count.
        zero_gradient_count: The largest number of images that pgd had no gradient for.
        surrogate_success: The surrogates' highest mean success rate under the transfer attack.
    """

    is_correct: Mask
    correct_masks: dict[AttackKind, list[Mask]] = field(default_factory=dict)
    unconverged_counts: dict[float, int] = field(default_factory=dict)
    zero_gradient_count: int = 0
    surrogate_success: float | None = None

    def get_pending(self, kind: AttackKind) -> Mask:
        """Return the images whose outcome under `kind` at the next epsilon is unknown."""
        return self.correct_masks.get(kind, [self.is_correct])[-1]

    def record(self, kind: AttackKind, is_misclassified: Mask) -> None:
        """Add the outcome of `kind` at the next epsilon."""
        remaining = self.get_pending(kind) & ~is_misclassified
        self.correct_masks.setdefault(kind, []).append(remaining)

    def get_robust_mask(self) -> Mask:
        """Return the images that are correct under every attack, shape (epsilons, N)."""
        return np.all(list(self.correct_masks.values()), axis=0)

    def compute_metrics(self, epsilons: Sequence[float]) -> list[EpsilonMetrics]:
        accuracies = {
            kind: np.mean(masks, 1).tolist() for kind, masks in self.correct_masks.items()
        }
        white_box = accuracies.get("white_box", [None] * len(epsilons))
        robust = self.get_robust_mask().mean(1).tolist()
        return [
            EpsilonMetrics(
                epsilon=epsilon,
                noise_accuracy=accuracies["noise"][index],
                transfer_accuracy=accuracies["transfer"][index],
                white_box_accuracy=white_box[index],
                robust_accuracy=robust[index],
                robust_accuracy_interval=compute_wilson_interval(
                    robust[index], len(self.is_correct)
                ),
            )
            for index, epsilon in enumerate(epsilons)
        ]

    def compute_class_metrics(
        self, labels: NDArray[np.int_], class_names: Sequence[str]
    ) -> list[ClassMetrics]:
        """Return the accuracies of each class that occurs in `labels`, shape (N,)."""
        transfer, robust = np.array(self.correct_masks["transfer"]), self.get_robust_mask()
        rows_by_class = {index: labels == index for index in np.unique(labels).tolist()}
        return [
            ClassMetrics(
                index=index,
                name=class_names[index],
                n=int(rows.sum()),
                clean_accuracy=self.is_correct[rows].mean(),
                transfer_accuracies=transfer[:, rows].mean(1).tolist(),
                robust_accuracies=robust[:, rows].mean(1).tolist(),
            )
            for index, rows in rows_by_class.items()
        ]
