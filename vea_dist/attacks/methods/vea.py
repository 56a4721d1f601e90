"""ViT-EnsembleAttack, for ensembles of vision transformers (ViTs)."""

from functools import reduce
from operator import add

import torch
from torch import Tensor

from vea_dist.attacks.method import Augmentations, Method
from vea_dist.attacks.pass_sum import sum_passes
from vea_dist.attacks.scaled_gradient import ScaledGradient
from vea_dist.options.methods import DEFAULT_AUGMENTATION_PARAMS, VeaOptions


class Vea(Method):
    """Augmented surrogates, automatic reweighting and an enlarged step."""

    allows_int8 = True
    options_class = VeaOptions
    options: VeaOptions

    @classmethod
    def get_default_augmentations(cls, options: VeaOptions, targeted: bool) -> Augmentations:
        return {name: DEFAULT_AUGMENTATION_PARAMS[name] for name in options.strategies}

    @property
    def step_size(self) -> float:
        return super().step_size * (self.options.q if self.options.enlarge else 1)

    def compute_direction(self, images: Tensor) -> Tensor:
        """Return the reweighted sum of the surrogates' gradients (Eq. 3)."""
        options = self.options
        # Without augmentation, more passes would only repeat the first.
        augmentations: list[str | None] = [*options.strategies * options.loop] or [None]
        sums = [
            sum_passes(self.ensemble, index, images, augmentations)
            for index in self.ensemble.indices
        ]
        log_losses = torch.stack([log_loss for log_loss, _ in sums])
        gradients = [gradient for _, gradient in sums]
        # Surrogates that are harder to fool get larger weights.
        log_weights = -(options.b if options.reweight else 0) * self.criterion.sign * log_losses
        log_weights -= log_weights.amax(0)
        return reduce(add, map(ScaledGradient.rescale, gradients, log_weights)).values
