"""Resizing by two matrix multiplications, whose gradient is deterministic on every device."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@lru_cache(maxsize=512)
@torch.inference_mode(False)
def get_resize_matrix(
    in_size: int, out_size: int, mode: str = "bilinear", antialias: bool = False
) -> Tensor:
    """Return the matrix, shape (out_size, in_size), that resizes an axis like `F.interpolate`."""
    basis = torch.eye(in_size, dtype=torch.float64, device="cpu")[None, None]
    return F.interpolate(basis, (out_size, in_size), mode=mode, antialias=antialias)[0, 0]


def create_interpolation_matrices(sources: Tensor, size: int, like: Tensor) -> Tensor:
    """Return linear interpolation matrices for one axis, with zero padding.

    Args:
        sources: The input coordinate of each output pixel, shape (..., out_size).
        size: The length of the input axis.
        like: A tensor with the result's type and device.

    Returns:
        The matrices, shape (..., out_size, size).
    """
    # Only the coordinates are copied to the device, asynchronously.
    sources = sources.to(like.dtype).to(like.device, non_blocking=True)
    return (1 - (sources[..., None] - torch.arange(size, device=like.device)).abs()).clamp_min(0)


def resample(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return `rows @ images @ columns.T`, shape (B, C, H_out, W_out).

    Args:
        images: Shape (B, C, H, W).
        rows: Shape (H_out, H), or (B, H_out, H) for one matrix per image.
        columns: Shape (W_out, W), or (B, W_out, W).
    """
    with torch.autocast(images.device.type, enabled=False):
        rows, columns = rows.to(images).unsqueeze(-3), columns.to(images).unsqueeze(-3)
        return rows @ images @ columns.mT


def resize(images: Tensor, size: tuple[int, int], mode: str) -> Tensor:
    """Resize `images`, shape (B, C, H, W), to `size` with antialiasing, and clamp to [0, 1]."""
    height, width = images.shape[-2:]
    if (height, width) == size:
        return images
    antialias = mode != "nearest-exact"  # which has no filter
    rows = get_resize_matrix(height, size[0], mode, antialias)
    columns = get_resize_matrix(width, size[1], mode, antialias)
    return resample(images, rows, columns).clamp(0, 1)


class DeterministicAdaptiveAvgPool2d(nn.Module):
    """`AdaptiveAvgPool2d`, as in VGG, with a backward pass that is deterministic on a GPU."""

    def __init__(self, layer: nn.AdaptiveAvgPool2d) -> None:
        super().__init__()
        size = layer.output_size
        self.size = size if isinstance(size, tuple | list) else (size, size)

    def forward(self, x: Tensor) -> Tensor:
        sizes = zip(x.shape[-2:], self.size, strict=True)
        return resample(x, *(get_resize_matrix(old, new or old, "area") for old, new in sizes))
