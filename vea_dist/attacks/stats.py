"""The pass counts and loss curves of an attack."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class AttackStats:
    """Sums over `image_count` images. Passes are keyed by surrogate index, losses also by step."""

    image_count: int = 0
    unconverged_count: int = 0  # images on which pgd had not converged at its last step
    forward_counts: Counter[int] = field(default_factory=Counter)
    backward_counts: Counter[int] = field(default_factory=Counter)
    loss_counts: Counter[tuple[int, int]] = field(default_factory=Counter)
    loss_sums: dict[tuple[int, int], Tensor | float] = field(default_factory=dict)

    def record_pass(self, surrogate_index: int, batch: Tensor) -> None:
        """Count one forward pass, and each backward pass that later runs through `batch`."""
        counts = {surrogate_index: len(batch)}
        self.forward_counts.update(counts)
        if batch.requires_grad:
            batch.register_hook(lambda _: self.backward_counts.update(counts))

    def record_losses(self, surrogate_index: int, step: int, losses: Tensor) -> None:
        key = surrogate_index, step
        self.loss_counts[key] += len(losses)
        self.loss_sums[key] = self.loss_sums.get(key, 0.0) + losses.sum()

    def add(self, other: "AttackStats") -> None:
        self.image_count += other.image_count
        self.unconverged_count += other.unconverged_count
        self.forward_counts += other.forward_counts
        self.backward_counts += other.backward_counts
        self.loss_counts += other.loss_counts
        for key, loss in other.loss_sums.items():
            self.loss_sums[key] = self.loss_sums.get(key, 0.0) + float(loss)

    def get_pass_counts(self, surrogate_index: int) -> tuple[float, float]:
        """Return the forward and backward passes through one surrogate, per image."""
        index, image_count = surrogate_index, max(self.image_count, 1)
        return self.forward_counts[index] / image_count, self.backward_counts[index] / image_count

    def get_loss_curve(self, surrogate_index: int) -> list[float]:
        """Return one surrogate's mean cross-entropy in each step in which it ran."""
        keys = sorted(key for key in self.loss_sums if key[0] == surrogate_index)
        return [float(self.loss_sums[key]) / self.loss_counts[key] for key in keys]
