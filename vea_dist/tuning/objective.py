"""The objective of the paper's Algorithm 1: transfer from one augmented surrogate to the others."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torchmetrics import Metric

from vea_dist.attacks.attack import Attack
from vea_dist.attacks.criterion import Criterion
from vea_dist.attacks.method import ProgressCallback
from vea_dist.attacks.registry import resolve_method

MARGIN_UNITS = 2**24  # margins are summed as integers, so the order of the sum does not matter


class TransferSuccessMetric(Metric):
    """The attack success rate, and a score that breaks its ties by the logit margin."""

    margin_count: Tensor
    success_count: Tensor
    tie_breaker_sum: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("margin_count", "success_count", "tie_breaker_sum"):
            self.add_state(name, torch.tensor(0), dist_reduce_fx="sum")

    def update(self, margins: Tensor) -> None:
        """Add logit margins of any shape. A positive margin is a success."""
        self.margin_count += margins.numel()
        self.success_count += (margins > 0).sum()
        squashed = 0.5 + torch.atan(margins.double().nan_to_num(-torch.inf) / 4) / torch.pi
        self.tie_breaker_sum += (squashed * (MARGIN_UNITS - 1)).long().sum()

    def compute(self) -> Tensor:
        """Return the success rate and the score, shape (2,)."""
        # The mean tie-breaker is below 1, so it never outranks one more success.
        tie_breaker = self.tie_breaker_sum.double() / (MARGIN_UNITS * self.margin_count)
        successes = self.success_count.double()
        return torch.stack([successes, successes + tie_breaker]) / self.margin_count


def compute_transfer_margins(
    attack: Attack,
    surrogate_index: int,
    strategy: str,
    values: Mapping[str, float],
    pixels: Tensor,
    labels: Tensor,
    keys: Sequence[str],
    on_progress: ProgressCallback | None = None,
) -> Tensor:
    """Run MI-FGSM on one augmented surrogate, and score the result on each of the others.

    Args:
        attack: Provides the K surrogates, the budget and the batch size.
        surrogate_index: The surrogate to attack.
        strategy: The augmentation to apply to it.
        values: That augmentation's parameters.
        pixels: Clean uint8 images, shape (B, 3, H, W), with B at least 1.
        labels: Their true classes, shape (B,).
        keys: One identifier for each image, which seeds its random sampling.
        on_progress: Called after each step with a fractional image count. They sum to B.

    Returns:
        Logit margins, shape (K - 1, B), which are positive for misclassified images.
    """
    attack.get_class_count(*pixels.shape[-2:])  # verifies the surrogates
    surrogate, device = attack.surrogates[surrogate_index], attack.policy.device
    settings = replace(attack.settings, strategies=[strategy], loop=1, enlarge=False)  # type: ignore[list-item]
    other_indices = [index for index in range(len(attack.surrogates)) if index != surrogate_index]
    with attack.policy.deterministic_context():
        pixels, criterion = pixels.to(device), Criterion(labels.to(device, copy=True))
        clean, params = pixels / 255, {surrogate.name: {strategy: values}}
        adversarial, _ = resolve_method(settings).run(
            [surrogate],
            params,
            clean,
            criterion,
            attack.constraint,
            keys,
            attack.get_batcher(clean),
            on_progress,
        )
        # Values that make the gradient non-finite score as the clean image does.
        adversarial = adversarial.where(adversarial.isfinite(), clean)
        quantized = attack.constraint.quantize_to_uint8(adversarial, pixels) / 255
        all_logits = attack.compute_logits(quantized, other_indices)
        return torch.stack([criterion.compute_margin(logits) for logits in all_logits])
