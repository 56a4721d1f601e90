"""Validation of the tensors that would otherwise give a wrong result without an error."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vea_dist.errors import InputError

RANGE_TOLERANCE = 1e-5  # resizing can leave pixels this far outside [0, 1]


def validate_images(images: Tensor) -> Tensor:
    """Validate the shape, dtype and [0, 1] range of `images`, and return a detached copy."""
    if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[1] not in (1, 3):
        actual = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise InputError(
            f"images must be a tensor of shape (B, 3, H, W) or (B, 1, H, W), not {actual}."
        )
    if not images.is_floating_point():
        raise InputError(f"images must be floats in [0, 1], not {images.dtype}: divide by 255.")
    images = images.detach().contiguous()
    if images.numel() == 0:
        return images.clone()
    low, high = map(float, images.aminmax())
    if not math.isfinite(high - low):
        raise InputError("images contains NaN or infinite values.")
    if low < -RANGE_TOLERANCE or high > 1 + RANGE_TOLERANCE:
        hint = "they look normalised, which each model does itself" if low < 0 else "divide by 255"
        raise InputError(f"images must be in [0, 1], not [{low:.3g}, {high:.3g}]: {hint}.")
    return images.clamp(0, 1)


def validate_labels(labels: Tensor | Sequence[int], image_count: int, class_count: int) -> Tensor:
    """Validate that `labels` has one class index for each image, and return an int64 copy."""
    try:
        tensor = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"labels must be class indices: {error}") from error
    if tensor.shape != (image_count,) or tensor.is_floating_point():
        raise InputError(
            f"labels must have one integer for each of the {image_count} images, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)}."
        )
    tensor = tensor.to(torch.int64, copy=True)
    for label in (int(tensor.min()), int(tensor.max())):
        if not 0 <= label < class_count:
            raise InputError(f"The label {label} is out of range: 0 to {class_count - 1}.")
    return tensor


def validate_keys(keys: Sequence[str], image_count: int) -> Sequence[str]:
    """Validate that `keys` has one entry for each image, and return it."""
    if isinstance(keys, str) or len(keys) != image_count:
        actual = "one string" if isinstance(keys, str) else len(keys)
        raise InputError(
            f"keys must have one entry for each of {image_count} images, not {actual}."
        )
    return keys


def validate_method_output(output: object, images: Tensor, source: str) -> Tensor:
    """Validate what `source` returned, and return it with the dtype and device of `images`."""
    if not isinstance(output, Tensor):
        actual = type(output).__name__
    elif output.shape != images.shape or not output.is_floating_point():
        actual = f"{output.dtype} of shape {tuple(output.shape)}"
    else:
        return output.detach().to(images)
    raise InputError(
        f"{source} must return a float tensor of shape {tuple(images.shape)}, not {actual}."
    )
