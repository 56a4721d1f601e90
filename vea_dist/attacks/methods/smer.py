"""SMER, the stochastic mini-batch attack with ensemble reweighting (Tang et al., 2024)."""

import torch
from torch import Tensor

from vea_dist import rng
from vea_dist.attacks.method import Method

# The update grows with the logits, and a negative weight would reverse the surrogate's gradient.
MIN_WEIGHT = 0.1


class Smer(Method):
    """Runs an inner loop over single surrogates, with learned weights on their logits."""

    round_count = 4  # permutations of the surrogates in each step
    learning_rate = 0.02
    weight_decay = 0.002

    def __init__(self) -> None:
        self.weights = self.clean.new_ones(len(self.ensemble.indices), len(self.clean), 1)

    def compute_direction(self, images: Tensor) -> Tensor:
        ensemble, indices = self.ensemble, self.ensemble.indices
        sampler = rng.create_python_rng(*ensemble.next_rng_key("smer"))
        order = [i for _ in range(self.round_count) for i in sampler.sample(indices, len(indices))]
        inner, velocity = images.detach(), torch.zeros_like(images)
        for index in order:
            logits = ensemble.compute_logits(index, inner.requires_grad_())
            direction = ensemble.backpropagate_loss(self.weights[index] * logits, inner).values
            # Without input diversity, a second forward pass would return the same logits.
            all_logits = [
                logits.detach()
                if other == index and not ensemble.uses_input_diversity
                else ensemble.compute_logits(other, inner.detach())
                for other in indices
            ]
            self.update_weights(torch.stack(all_logits))
            inner, velocity = self.apply_momentum_step(inner, velocity, direction, momentum=1)
        return velocity

    def update_weights(self, logits: Tensor) -> None:
        """Take one gradient ascent step on the weights of `logits`, shape (K, B, classes)."""
        weights = self.weights.requires_grad_()
        reward = self.criterion.sign * self.criterion.compute_log_loss((weights * logits).mean(0))
        (gradient,) = torch.autograd.grad(reward.sum(), weights)
        update = self.learning_rate * (gradient - self.weight_decay * weights)
        self.weights = (weights + update).clamp_min(MIN_WEIGHT).detach()
