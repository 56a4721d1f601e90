"""The input transformations of DI-FGSM and vea-plus, and the filters on their gradients."""

import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vea_dist.kernels.resample import create_interpolation_matrices, resample


def resize_and_pad(images: Tensor, rngs: Sequence[random.Random]) -> Tensor:
    """Input diversity: with probability 0.5, enlarge an image, pad it and resize it back.

    Args:
        images: Shape (B, C, H, W), as is the result.
        rngs: One generator for each image.
    """
    samples = {
        index: [rng.random() for _ in range(3)]
        for index, rng in enumerate(rngs)
        if rng.random() < 0.5
    }
    if not samples:
        return images
    growth, top, left = torch.tensor(list(samples.values()), dtype=torch.float64).T
    rows = _build_resize_and_pad_matrix(images.shape[-2], growth, top, images)
    columns = _build_resize_and_pad_matrix(images.shape[-1], growth, left, images)
    outputs = list(images)
    transformed = resample(torch.stack([outputs[index] for index in samples]), rows, columns)
    for index, image in zip(samples, transformed, strict=True):
        outputs[index] = image
    return torch.stack(outputs)


def _build_resize_and_pad_matrix(size: int, growth: Tensor, offset: Tensor, like: Tensor) -> Tensor:
    """Return the matrices, (B, size, size), that enlarge, pad and shrink one axis."""
    padded_size = round(size * 248 / 224)
    enlarged_size = size + (growth[:, None] * (padded_size - size)).floor()
    start = (offset[:, None] * (padded_size - enlarged_size + 1)).floor()
    positions = torch.arange(padded_size) - start + 0.5
    sources = (positions * size / enlarged_size - 0.5).clamp(0, size - 1)
    enlarge = create_interpolation_matrices(
        sources.where((positions > 0) & (positions < enlarged_size), -1), size, like
    )
    centres = torch.arange(size, dtype=torch.float64) + 0.5
    return (
        create_interpolation_matrices(centres * padded_size / size - 0.5, padded_size, like)
        @ enlarge
    )


def apply_random_zoom(
    images: Tensor, rngs: Sequence[random.Random], zoom_in: float, zoom_out: float, shift: float
) -> Tensor:
    """Return a random resized crop of each image, reflected where it exceeds the image.

    Args:
        images: Shape (B, C, H, W), as is the result.
        rngs: One generator for each image.
        zoom_in: The largest fraction by which the crop is smaller than the image.
        zoom_out: The largest fraction by which it is larger.
        shift: The largest offset of a crop of the image's size, as a fraction of half a side.
    """
    crops = []
    for rng in rngs:
        scale = 1 + rng.uniform(0, zoom_out) - rng.uniform(0, zoom_in)
        crops.append([scale, *(rng.uniform(-1, 1) * (abs(scale - 1) + shift) for _ in "yx")])
    scales, *offsets = torch.tensor(crops, dtype=torch.float64).T[..., None]
    matrices = []
    for size, offset in zip(images.shape[-2:], offsets, strict=True):
        # Coordinates from the image's edge, which is half a pixel before the first centre.
        sources = scales * (torch.arange(size) + 0.5 - size / 2) + (1 + offset) * size / 2
        reflected = (size - 0.5 - (sources % (2 * size) - size).abs()).clamp(0, size - 1)
        matrices.append(create_interpolation_matrices(reflected, size, images))
    return resample(images, *matrices)


def flip_randomly(images: Tensor, rngs: Sequence[random.Random], is_allowed: Tensor) -> Tensor:
    """Mirror each of `images`, (B, C, H, W), with probability 0.5 where `is_allowed`, (B,)."""
    is_flipped = is_allowed & is_allowed.new_tensor([rng.random() < 0.5 for rng in rngs])
    return images.flip(3).where(is_flipped[:, None, None, None], images)


def smooth_gradient(gradient: Tensor) -> Tensor:
    """Convolve `gradient`, (B, 3, H, W), with a 5x5 Gaussian truncated at 3 standard deviations."""
    weights = torch.linspace(-3, 3, 5, device=gradient.device).square().div(-2).softmax(0)
    kernel = torch.outer(weights, weights).to(gradient.dtype)
    channels = gradient.shape[1]
    return F.conv2d(gradient, kernel.expand(channels, 1, 5, 5), padding=2, groups=channels)


def blur_gradient(gradient: Tensor, relative_std: float) -> Tensor:
    """Blur `gradient`, (B, C, H, W), with a Gaussian of `relative_std` times each side."""
    if relative_std == 0:
        return gradient
    matrices = []
    for size in gradient.shape[-2:]:
        positions = torch.arange(size, device=gradient.device, dtype=gradient.dtype)
        exponents = -(((positions[:, None] - positions) / (relative_std * size)) ** 2) / 2
        # Subnormal weights would make the matrix multiplication slow.
        matrices.append(exponents.where(exponents > -20, -torch.inf).softmax(1))
    return resample(gradient, *matrices)


def scale_chroma(gradient: Tensor, factor: float) -> Tensor:
    """Multiply each channel's difference from the mean over channels, (B, C, H, W), by `factor`."""
    return gradient.mean(1, keepdim=True).lerp(gradient, factor)
