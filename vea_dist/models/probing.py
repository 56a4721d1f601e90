"""Runs a model on seeded probe images."""

import re
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from vea_dist import rng
from vea_dist.errors import InputError
from vea_dist.models.classifier import Classifier, evaluation_mode

# Stored signatures depend on these constants and on `create_probe_images`.
NOISE_AMPLITUDES = (0.1, 0.0, 0.6)  # one probe image for each
PROJECTION_COUNT = 8


@dataclass(frozen=True)
class ProbeResult:
    """The result of `probe_model`."""

    logits: Tensor  # float64, shape (B, classes)
    is_randomized: bool  # the model used a global random number generator
    model_device: torch.device

    def has_same_logits(self, other: Self) -> bool:
        return torch.allclose(self.logits, other.logits, atol=1e-5, equal_nan=True)


def create_probe_images(height: int, width: int) -> Tensor:
    """Return smooth colour fields with added noise, shape (3, 3, height, width), in [0, 1]."""
    colors = _sample_uniform("colors", len(NOISE_AMPLITUDES), 3, 4, 4)
    images = F.interpolate(colors, (height, width), mode="bilinear")
    amplitudes = images.new_tensor(NOISE_AMPLITUDES).view(-1, 1, 1, 1)
    images = images.lerp(_sample_uniform("noise", *images.shape), amplitudes)
    return ((images * 255).round() / 255).float()


def probe_model(model: Classifier, images: Tensor) -> ProbeResult:
    """Detect the conventions of `model`, and run it on `images` with seeded generators.

    Raises:
        InputError: If the model fails, or does not return a row of logits for each image.
    """
    device = model.mean.device
    try:
        with evaluation_mode(model), torch.no_grad():
            with rng.seed_global_generators(device, "probe"):
                model.detect_conventions(images[:1])
            with rng.seed_global_generators(device, "probe") as were_generators_used:
                logits = model(images)
                is_randomized = were_generators_used()
    except InputError:
        raise
    except Exception as error:  # a user's model can raise any exception
        shape = (1, min(model.channels, images.shape[1]), *(model.size or images.shape[2:]))
        raise InputError(
            f"{model.name} fails on an input of shape {shape}: {type(error).__name__}: "
            f"{str(error).rstrip('.')}.{_suggest_input_option(model, shape[1], str(error))}"
        ) from error
    if logits.ndim != 2 or len(logits) != len(images) or logits.shape[1] < 2:
        raise InputError(
            f"{model.name} returns the shape {tuple(logits.shape)} for {len(images)} image(s), "
            f"not one logit for each image and class."
        )
    if logits.isnan().any(1).all():
        raise InputError(f"{model.name} returns NaN logits.")
    return ProbeResult(logits.double(), is_randomized, device)


def _suggest_input_option(model: Classifier, channel_count: int, message: str) -> str:
    kernels = [weight for weight in model.parameters() if weight.ndim == 4]
    if "channel" in message:
        is_grey = kernels and kernels[0].shape[1] == 1 != channel_count
        return " For a model of grey images, set channels: 1 in its entry." if is_grey else ""
    is_about_size = re.search(r"shapes? |size of|input (height|width|size)", message, re.IGNORECASE)
    return " Set its input size in its entry, as size: [HEIGHT, WIDTH]." if is_about_size else ""


def center_logits(logits: Tensor) -> Tensor:
    """Subtract each row's mean, which does not affect the probabilities."""
    logits = logits.double().nan_to_num(0, 0, 0)  # a masked class has the logit -inf
    return logits - logits.mean(1, keepdim=True)


def compute_signature(logits: Tensor) -> list[float]:
    """Return random projections of `logits`, which preserve distances between models."""
    return _project(center_logits(logits))


def compute_gradient_signature(model: Classifier, image: Tensor) -> list[float]:
    """Return random projections of an input gradient, which a custom backward pass changes."""
    image = image.clone().requires_grad_()
    with evaluation_mode(model), rng.seed_global_generators(model.mean.device, "probe"):
        logits = center_logits(model(image))
        (gradient,) = torch.autograd.grad(logits[0, 0], image)
    return _project(gradient.flatten(1).double().nan_to_num(0, 0, 0))


def _project(rows: Tensor) -> list[float]:
    projection = _sample_uniform("projection", rows.shape[1], PROJECTION_COUNT) - 0.5
    return [float(f"{value:.5g}") for value in (rows.cpu() @ projection).flatten().tolist()]


def _sample_uniform(purpose: str, *shape: int) -> Tensor:
    # From SHAKE-128, since no library's generator promises the same samples in every release.
    return rng.hash_to_bytes(torch.Size(shape).numel(), "probe", purpose).view(shape).double() / 255
