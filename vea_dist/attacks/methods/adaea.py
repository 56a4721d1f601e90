"""AdaEA, the adaptive ensemble attack (Chen et al., 2023)."""

from itertools import permutations

import torch
from torch import Tensor

from vea_dist.attacks.constraints import MIN_DENOMINATOR
from vea_dist.attacks.method import Method

MAX_LOG_RATIO = 30  # larger loss ratios are scaled down together; their softmax is one-hot anyway


class AdaEA(Method):
    """Weights each surrogate by how much its step increases the other surrogates' losses."""

    beta = 10.0  # the inverse temperature of the weights
    eta = -0.3  # pixels whose gradients have a lower mean cosine similarity are not updated

    def compute_direction(self, images: Tensor) -> Tensor:
        ensemble = self.ensemble
        all_logits = [ensemble.compute_logits(index, images) for index in ensemble.indices]
        gradients = [
            ensemble.backpropagate_loss(logits, images, retain_graph=True).values
            for logits in all_logits
        ]
        if len(gradients) == 1:
            return gradients[0]
        weights = self.compute_weights(images, gradients)
        fused_logits = (weights[..., None] * torch.stack(all_logits)).sum(0)
        gradient = ensemble.backpropagate_loss(fused_logits, images).values
        return gradient * compute_agreement_mask(gradients, self.eta)

    @torch.no_grad()
    def compute_weights(self, images: Tensor, gradients: list[Tensor]) -> Tensor:
        """Return the weights of the surrogates' logits, shape (K, B)."""
        # log_losses[j, i] is surrogate i's log loss after a step along surrogate j's gradient.
        log_losses = images.new_empty(len(gradients), len(gradients), len(images))
        for j, gradient in enumerate(gradients):
            moved = self.apply_step(images, gradient)
            for i in self.ensemble.indices:
                log_losses[j, i] = self.criterion.compute_log_loss(self.ensemble.forward(i, moved))
        log_ratios = self.criterion.sign * (log_losses - log_losses.diagonal().T)
        log_ratios -= (log_ratios.amax((0, 1)) - MAX_LOG_RATIO).clamp_min(0)
        ratio_sums = log_ratios.exp().sum(1)  # the diagonal adds the same constant to each
        return torch.softmax(self.beta * ratio_sums, dim=0)


def compute_agreement_mask(gradients: list[Tensor], threshold: float) -> Tensor:
    """Return where the mean cosine similarity over channels reaches `threshold`, (B, 1, H, W)."""
    units = [
        gradient / gradient.square().sum(1, keepdim=True).sqrt().clamp_min(MIN_DENOMINATOR)
        for gradient in gradients
    ]
    # As in the authors' code, the last surrogate's row of the cosine matrix counts as zero.
    pairs = list(permutations(range(len(units)), 2))
    cosines = [(units[i] * units[j]).sum(1, keepdim=True) for i, j in pairs if i < len(units) - 1]
    return torch.stack(cosines).sum(0) / len(pairs) >= threshold
