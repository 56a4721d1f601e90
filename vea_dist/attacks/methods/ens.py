"""Ens, the averaging ensemble attack (Liu et al., 2017)."""

from functools import reduce
from operator import add

from torch import Tensor

from vea_dist.attacks.method import Method
from vea_dist.options.methods import EnsOptions


class Ens(Method):
    """Averages the surrogates' losses or logits with equal weights."""

    options_class = EnsOptions
    options: EnsOptions

    def compute_direction(self, images: Tensor) -> Tensor:
        ensemble = self.ensemble
        if self.options.fuse == "logits":
            mean_logits = ensemble.compute_all_logits(images).mean(0)
            return ensemble.backpropagate_loss(mean_logits, images).values
        gradients = (ensemble.compute_scaled_gradient(index, images) for index in ensemble.indices)
        return reduce(add, gradients).values
