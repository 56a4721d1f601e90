"""Gradients whose magnitude may be outside the range of a float."""

from dataclasses import dataclass

import torch
from torch import Tensor

MIN_LOG_FACTOR = -15.0  # the part of a factor below this is carried in log space


@dataclass(frozen=True)
class ScaledGradient:
    """The gradient `exp(log_scale) * values`.

    The gradient of cross-entropy shrinks exponentially with the logit margin, and underflows in
    float32 at a margin of about 100. Sums of this class are exact at any margin.

    Attributes:
        values: The gradient up to a positive factor for each image, shape (B, ...).
        log_scale: The logarithm of that factor, shape (B,).
    """

    values: Tensor
    log_scale: Tensor

    @classmethod
    def from_log_factor(cls, values: Tensor, log_factor: Tensor) -> "ScaledGradient":
        """Return `exp(log_factor) * values`, with `log_scale=0` unless the factor is tiny."""
        retained = log_factor.clamp_min(MIN_LOG_FACTOR)
        return cls(_multiply_by_exp(values, retained), log_factor - retained)

    def rescale(self, log_factor: Tensor) -> "ScaledGradient":
        """Multiply each image's gradient by `exp(log_factor)`, shape (B,)."""
        return ScaledGradient(self.values, self.log_scale + log_factor)

    def split(self, image_count: int) -> list["ScaledGradient"]:
        """Return the gradient of each stacked pass on `image_count` images."""
        return list(
            map(ScaledGradient, self.values.split(image_count), self.log_scale.split(image_count))
        )

    def backpropagate(self, output: Tensor, source: Tensor) -> "ScaledGradient":
        """Return the gradient with respect to `source`, if this is that of its `output`."""
        (values,) = torch.autograd.grad(output, source, self.values.to(output), retain_graph=True)
        return ScaledGradient(values, self.log_scale)

    def _is_nonzero(self) -> Tensor:
        return self.values.flatten(1).any(1)

    def __add__(self, other: "ScaledGradient") -> "ScaledGradient":
        # A term that is zero must not set the scale, or the other term could underflow.
        lowest = torch.finfo(self.log_scale.dtype).min
        first, second = (term.log_scale.where(term._is_nonzero(), lowest) for term in (self, other))
        log_scale = torch.maximum(first, second)
        values = _multiply_by_exp(self.values, first - log_scale)
        return ScaledGradient(
            values + _multiply_by_exp(other.values, second - log_scale), log_scale
        )

    def __sub__(self, other: "ScaledGradient") -> "ScaledGradient":
        return self + ScaledGradient(-other.values, other.log_scale)


def _multiply_by_exp(values: Tensor, exponent: Tensor) -> Tensor:
    return values * exponent.exp().view(-1, *[1] * (values.ndim - 1))
