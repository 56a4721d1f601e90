"""Input defences of a target model. Each maps images in [0, 1], (B, 3, H, W), to the same."""

import io
import random
import re

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from vea_dist import rng
from vea_dist.errors import InputError, format_suggestion
from vea_dist.kernels.resample import resize


def compress_jpeg(images: Tensor, quality: int) -> Tensor:
    """Compress and decompress as JPEG at `quality` (Guo et al., 2018)."""
    compressed = []
    for pixels in (images * 255).round().to("cpu", torch.uint8):
        buffer = io.BytesIO()
        to_pil_image(pixels).save(buffer, "JPEG", quality=quality)
        compressed.append(pil_to_tensor(Image.open(buffer)))
    return torch.stack(compressed).to(images) / 255


def reduce_bit_depth(images: Tensor, bits: int) -> Tensor:
    """Quantise each channel to `bits` bits (Xu et al., 2018)."""
    return (images * (2**bits - 1)).round() / (2**bits - 1)


def resize_and_pad(images: Tensor, percent: int, seed: int | None = None) -> Tensor:
    """Enlarge by up to `percent` and pad, seeded by `seed` or each image (Xie et al., 2018)."""
    height, width = images.shape[-2:]
    padded_height, padded_width = (round(side * (1 + percent / 100)) for side in (height, width))
    padded = []
    for image, key in zip(images.split(1), rng.hash_images(images), strict=True):
        generator = rng.create_python_rng("resize-pad", key if seed is None else seed)
        new_width = generator.randint(width, padded_width)
        new_height = min(padded_height, round(new_width * height / width))
        columns, rows = padded_width - new_width, padded_height - new_height
        left, top = generator.randint(0, columns), generator.randint(0, rows)
        enlarged = resize(image, (new_height, new_width), "bilinear")
        padded.append(F.pad(enlarged, [left, columns - left, top, rows - top]))
    return resize(torch.cat(padded), (height, width), "bilinear")


# By name: the function, its default strength and its maximum strength.
DEFENCES = {
    "jpeg": (compress_jpeg, 75, 100),
    "bit-depth": (reduce_bit_depth, 3, 8),
    "resize-pad": (resize_and_pad, 11, 100),
}


class TargetSpec:
    """A parsed target name: `resnet50+jpeg:50` is resnet50 after JPEG compression at quality 50.

    Args:
        target: A model name, followed by any number of `+defence` or `+defence:strength`.
        custom_names: User-defined model names, which may contain `+`.
    """

    def __init__(self, target: str, custom_names: tuple[str, ...] = ()) -> None:
        self.model_name = target
        self.defences: list[tuple[str, int]] = []
        while self.model_name not in custom_names and "+" in self.model_name:
            self.model_name, _, suffix = self.model_name.rpartition("+")
            self.defences.insert(0, _parse_defence(suffix))

    def __call__(self, images: Tensor) -> Tensor:
        """Apply the defences in order to `images` in [0, 1], shape (B, 3, H, W)."""
        for name, strength in self.defences:
            images = DEFENCES[name][0](images, strength)
        return images

    def apply_differentiably(self, images: Tensor) -> Tensor:
        """Apply the defences as an adaptive attack must (Athalye et al., 2018).

        A quantising defence gets the identity as its backward pass. A random one samples from the
        global generator, so that the attack averages its gradient over several samples.
        """
        for name, strength in self.defences:
            if name == "resize-pad":
                images = resize_and_pad(images, strength, random.getrandbits(62))
            else:
                images = DEFENCES[name][0](images.detach(), strength) + (images - images.detach())
        return images


def _parse_defence(suffix: str) -> tuple[str, int]:
    name, _, strength = suffix.lower().partition(":")
    if name not in DEFENCES:
        raise InputError(f"Unknown defence {name!r}.{format_suggestion(name, DEFENCES)}")
    _, default, maximum = DEFENCES[name]
    if strength and not (re.fullmatch(r"\d+", strength) and 1 <= int(strength) <= maximum):
        raise InputError(
            f"The strength of {name} must be an integer from 1 to {maximum}, not {strength!r}."
        )
    return name, int(strength or default)
