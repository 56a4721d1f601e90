"""Random noise of the full budget: the control that any attack must beat."""

from torch import Tensor

from vea_dist.attacks.method import Method
from vea_dist.options.methods import NoiseOptions


class Noise(Method):
    """One step of size epsilon in a random direction. It runs no model."""

    options_class = NoiseOptions

    @property
    def steps(self) -> int:
        return 1

    def compute_direction(self, images: Tensor) -> Tensor:
        return self.ensemble.sample_uniform(images, "noise")
