"""The attack's loss, computed so that it does not saturate at any confidence."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

LINEAR_LOG_LOSS_BELOW = -30.0  # log(softplus(x)) equals x to 1e-13 below this


@dataclass(frozen=True)
class Criterion:
    """The untargeted or targeted objective. `logits` has the shape (..., B, classes).

    Args:
        classes: The true classes or, if `targeted`, the target classes, shape (B,).
        targeted: Whether the attack succeeds by reaching `classes` instead of leaving them.
    """

    classes: Tensor
    targeted: bool = False

    def compute_log_odds(self, logits: Tensor) -> Tensor:
        """Return log((1 - p) / p), shape (B,), where p is the probability of `classes`.

        Cross-entropy is the softplus of this, so its gradient is `1 - p` times this one's.
        """
        class_logit, other_logits = self._split_logits(logits)
        return other_logits.logsumexp(-1) - class_logit

    def compute_log_loss(self, logits: Tensor) -> Tensor:
        """Return the logarithm of the cross-entropy, shape (B,)."""
        log_odds = self.compute_log_odds(logits)
        clamped = log_odds.clamp_min(LINEAR_LOG_LOSS_BELOW)
        return (-F.logsigmoid(-clamped)).log() + (log_odds - clamped)

    @property
    def sign(self) -> int:
        """1 if the attack maximises the loss, and -1 if it minimises it."""
        return -1 if self.targeted else 1

    def compute_margin(self, logits: Tensor) -> Tensor:
        """Return the logit margin, shape (B,), which is positive where the attack succeeds."""
        class_logit, other_logits = self._split_logits(logits)
        return self.sign * (other_logits.amax(-1) - class_logit)

    def _split_logits(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        is_class = torch.arange(logits.shape[-1], device=logits.device) == self.classes[:, None]
        return logits.where(is_class, 0).sum(-1), logits.masked_fill(is_class, -torch.inf)
