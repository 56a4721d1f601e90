"""Checks of a surrogate's copies against the original model."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from vea_dist import rng
from vea_dist.errors import InputError
from vea_dist.models.probing import ProbeResult, center_logits

# The largest relative error of a copy's logits that rounding explains.
FLOAT32_TOLERANCE, LOW_PRECISION_TOLERANCE = 1e-3, 0.2


def matches_probe(
    forward: Callable[[Tensor], Tensor], image: Tensor, probe: ProbeResult, is_low_precision: bool
) -> bool:
    """Return whether a copy reproduces the original's logits, up to rounding.

    Args:
        forward: The copy's forward pass.
        image: The probe image, shape (1, 3, H, W).
        probe: The original's result on `image`.
        is_low_precision: Whether either model computes in fewer than 32 bits.
    """
    try:
        with rng.seed_global_generators(image.device, "probe"):
            actual = forward(image.detach().requires_grad_()).detach()
        if probe.is_randomized and actual.device != probe.model_device:
            return True  # each device's generator gives different samples
        expected = center_logits(probe.logits).to(actual.device)
        error = (center_logits(actual) - expected).norm()
    except Exception:  # the user's code may depend on a layer that was replaced
        return False
    tolerance = LOW_PRECISION_TOLERANCE if is_low_precision else FLOAT32_TOLERANCE
    return bool(error <= tolerance * expected.norm())


def check_differentiable(forward: Callable[[Tensor], Tensor], image: Tensor, name: str) -> None:
    """Raise `InputError` if the surrogate `name` has no gradient at `image`, shape (1, 3, H, W)."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about operators without a derivative
            torch.autograd.grad(forward(image.requires_grad_())[0, 0], image)
    except RuntimeError as error:
        raise InputError(
            f"Surrogate {name} is not differentiable: it gives no gradient with respect "
            f"to the image ({str(error).splitlines()[0]})"
        ) from error
