"""Derives a `Classifier`'s preprocessing from an image processor of transformers.

Each processor class has its own flags for cropping, rescaling and channel order, so the
preprocessing is measured on uniform images and not read from the flags.
"""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vea_dist.errors import InputError

# `F.interpolate`'s mode for each of Pillow's filters. The others are closest to bilinear.
INTERPOLATION_MODES = {
    Image.Resampling.NEAREST: "nearest-exact",
    Image.Resampling.LANCZOS: "lanczos",
    Image.Resampling.BICUBIC: "bicubic",
}


def measure_preprocessing(processor: Any, channel_count: int, name: str) -> dict[str, Any]:
    """Return the `Classifier` arguments that reproduce `processor`, without its crop.

    Args:
        processor: An image processor of transformers.
        channel_count: The number of channels that the model takes, 1 or 3.
        name: The model's name, for messages.

    Returns:
        `interpolation`, `mean`, `std` and `is_bgr`, and `size` if the output size is fixed.

    Raises:
        InputError: If the processor does more than resize, crop, normalise and reverse channels.
    """

    def process_color(color: tuple[int, ...], side: int = 64) -> Tensor:
        image = Image.new("L" if channel_count == 1 else "RGB", (side, side), color[:channel_count])
        pixels = processor(image, return_tensors="pt").get("pixel_values")
        if pixels is None or pixels.shape[:-2] != (1, channel_count):
            raise _make_processor_error(processor, name)
        return pixels[0].double()

    color = (40, 110, 230)
    images = [process_color(values) for values in ((0,) * 3, (255,) * 3, color)]
    height, width = images[0].shape[1:]
    black, white, colored = (image[:, height // 2, width // 2] for image in images)  # not padding
    std = 1 / (white - black)
    mean = -black * std
    restored = 255 * (colored * std + mean)
    expected = restored.new_tensor(color[:channel_count])
    is_bgr = not torch.allclose(restored, expected, atol=0.01)
    if is_bgr:
        mean, std, restored = mean.flip(0), std.flip(0), restored.flip(0)
    if not torch.allclose(restored, expected, atol=0.01):
        raise _make_processor_error(processor, name)
    has_fixed_size = process_color(color, side=96).shape[1:] == (height, width)
    return ({"size": (height, width)} if has_fixed_size else {}) | {
        "interpolation": _get_interpolation(processor),
        # Six digits remove the processor's float32 rounding.
        "mean": [float(f"{value:.6g}") for value in mean.tolist()],
        "std": [float(f"{value:.6g}") for value in std.tolist()],
        "is_bgr": is_bgr,
    }


def _get_interpolation(processor: Any) -> str:
    if hasattr(processor, "data_config"):  # the processor of a wrapped timm model
        return "bicubic" if processor.data_config["interpolation"] == "bicubic" else "bilinear"
    resample = getattr(processor, "resample", Image.Resampling.BILINEAR)
    return INTERPOLATION_MODES.get(resample, "bilinear")


def _make_processor_error(processor: object, name: str) -> InputError:
    return InputError(
        f"The image processor of {name}, {type(processor).__name__}, does not return a resized and "
        f"normalised image as `pixel_values`. Wrap the model and its preprocessing in a `module`."
    )
