"""Norm constraints on the perturbation, for float images and for their uint8 quantisation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from vea_dist.epsilon import count_intensity_levels

IMAGE_DIMS = (1, 2, 3)  # the dimensions of one image in a batch
MIN_DENOMINATOR = 1e-30


def normalize_by_mean_abs(direction: Tensor) -> Tensor:
    """Divide each image's `direction`, shape (B, C, H, W), by its mean absolute value."""
    return direction / direction.abs().mean(IMAGE_DIMS, keepdim=True).clamp_min(MIN_DENOMINATOR)


@dataclass(frozen=True)
class NormConstraint(ABC):
    """A bound on each image's perturbation. Tensors have the shape (B, C, H, W).

    Args:
        epsilon: The largest norm, for pixels in [0, 1].
        is_grey: Whether the perturbation must also be equal in all channels.
        is_quantized: Whether the result will be stored as uint8.
    """

    epsilon: float
    is_grey: bool = False
    is_quantized: bool = False

    @abstractmethod
    def normalize_step(self, direction: Tensor) -> Tensor:
        """Return the step of norm 1 that has the largest inner product with `direction`."""

    @abstractmethod
    def clip_perturbation(self, perturbation: Tensor) -> Tensor:
        """Return the nearest perturbation within the budget."""

    @abstractmethod
    def round_perturbation(self, levels: Tensor, copies: int) -> Tensor:
        """Round `levels` to integers that are within the budget when repeated `copies` times."""

    @abstractmethod
    def is_violated(self, levels: Tensor) -> Tensor:
        """Return whether each perturbation in integer intensity levels exceeds the budget, (B,)."""

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """Project `images` onto the budget around `clean`, and then onto [0, 1]."""
        perturbation = self.clip_perturbation(self.tie_channels(images - clean))
        if self.is_grey:  # clamping each channel separately would add colour
            perturbation = perturbation.clamp(-clean.amin(1, True), 1 - clean.amax(1, True))
        return (clean + perturbation).clamp(0, 1)

    def tie_channels(self, direction: Tensor) -> Tensor:
        """Return `direction`, with its channels averaged if the perturbation must be grey."""
        return direction.mean(1, keepdim=True).expand_as(direction) if self.is_grey else direction

    def round_as_stored(self, images: Tensor, clean: Tensor) -> Tensor:
        """Return the float images that a target gets if `images` are the attack's result."""
        if not self.is_quantized:
            return images
        return self.quantize_to_uint8(images, (clean * 255).round()).to(images.dtype) / 255

    def quantize_to_uint8(self, images: Tensor, clean: Tensor) -> Tensor:
        """Return float `images` as uint8, within the budget around the uint8 images `clean`."""
        levels, copies = images * 255 - clean, 1
        if self.is_grey:
            levels, copies = levels.mean(1, keepdim=True), levels.shape[1]
        return (clean + self.round_perturbation(levels, copies)).clamp(0, 255).to(torch.uint8)


class LinfConstraint(NormConstraint):
    """The L-infinity norm: no value changes by more than `epsilon`."""

    @property
    def max_levels(self) -> int:
        return count_intensity_levels(self.epsilon)

    def normalize_step(self, direction: Tensor) -> Tensor:
        return direction.sign()

    def clip_perturbation(self, perturbation: Tensor) -> Tensor:
        return perturbation.clamp(-self.epsilon, self.epsilon)

    def round_perturbation(self, levels: Tensor, copies: int) -> Tensor:
        return levels.round().clamp(-self.max_levels, self.max_levels)

    def is_violated(self, levels: Tensor) -> Tensor:
        return levels.abs().amax(IMAGE_DIMS) > self.max_levels


class L2Constraint(NormConstraint):
    """The Euclidean norm over all values of an image."""

    @property
    def max_squared_levels(self) -> float:
        return (self.epsilon * 255) ** 2

    def normalize_step(self, direction: Tensor) -> Tensor:
        return direction / _compute_l2_norm(direction)

    def clip_perturbation(self, perturbation: Tensor) -> Tensor:
        return perturbation * (self.epsilon / _compute_l2_norm(perturbation)).clamp_max(1)

    def round_perturbation(self, levels: Tensor, copies: int) -> Tensor:
        # Rounding to nearest exceeds a large budget and erases a small one. So truncate, then
        # round magnitudes up, largest remainder first, until the norm is restored.
        magnitude = levels.flatten(1).abs().double().round(decimals=3)
        floor = magnitude.floor().long()
        remainder, order = (magnitude - floor).sort(dim=1, descending=True, stable=True)
        allowed = magnitude.square().sum(1).clamp_max(self.max_squared_levels / copies)
        slack = allowed - floor.square().sum(1)
        rounds_up = ((2 * floor.gather(1, order) + 1).cumsum(1) <= slack[:, None]) & (remainder > 0)
        return levels.sign() * floor.scatter_add(1, order, rounds_up.long()).view_as(levels)

    def is_violated(self, levels: Tensor) -> Tensor:
        return levels.long().square().sum(IMAGE_DIMS).double() > self.max_squared_levels


def _compute_l2_norm(batch: Tensor) -> Tensor:
    return torch.linalg.vector_norm(batch, dim=IMAGE_DIMS, keepdim=True).clamp_min(MIN_DENOMINATOR)


CONSTRAINTS: dict[str, type[LinfConstraint | L2Constraint]] = {
    "linf": LinfConstraint,
    "l2": L2Constraint,
}
