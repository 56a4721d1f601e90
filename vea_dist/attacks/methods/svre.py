"""SVRE, the stochastic variance reduced ensemble attack (Xiong et al., 2022)."""

from functools import cache, partial

import torch
from torch import Tensor

from vea_dist import rng
from vea_dist.attacks.method import Method


class Svre(Method):
    """Runs an inner loop of variance-reduced steps on single surrogates."""

    inner_steps_per_surrogate = 4

    def compute_direction(self, images: Tensor) -> Tensor:
        ensemble = self.ensemble
        anchor = ensemble.backpropagate_loss(ensemble.compute_all_logits(images).mean(0), images)
        compute_outer_gradient = partial(ensemble.compute_scaled_gradient, images=images)
        if not ensemble.uses_input_diversity:  # it is then the same in each call
            compute_outer_gradient = cache(compute_outer_gradient)  # type: ignore[assignment]
        sampler = rng.create_python_rng(*ensemble.next_rng_key("svre"))
        inner, velocity = images.detach(), torch.zeros_like(images)
        for _ in range(self.inner_steps_per_surrogate * len(ensemble.indices)):
            index = sampler.randrange(len(ensemble.indices))
            gradient = ensemble.compute_scaled_gradient(index, inner.requires_grad_())
            # The correction is summed first: its terms may cancel, and be far larger than the rest.
            gradient += anchor - compute_outer_gradient(index)
            inner, velocity = self.apply_momentum_step(inner, velocity, gradient.values, momentum=1)
        return velocity
