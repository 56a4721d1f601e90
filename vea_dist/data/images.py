"""Decode, resize and encode 8-bit RGB images."""

import io
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from vea_dist.concurrency import ByteBudget
from vea_dist.errors import InputError
from vea_dist.image_size import Size, get_height_width, normalize_size

SUFFIXES = (
    *("png", "jpg", "jpeg", "jpe", "jfif", "webp", "bmp"),
    *("tif", "tiff", "gif", "ppm", "pgm", "avif"),
)
MAX_PIXELS = 160_000_000
MAX_BYTES = 512 << 20
DEFAULT_SIZE = 224
MAX_FAILED_FRACTION = 0.05
BYTES_PER_PIXEL = 8  # Pillow holds an image and its converted or rotated copy, at up to 4 each
STRIP_PIXELS = 1 << 20  # converted at a time

_decoding_budget = ByteBudget(512 << 20)

# Detected from the content, not the suffix. EPS is excluded: Pillow would run Ghostscript on it.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")

# Pillow warns about corrupt metadata, which is unused, and about size, which MAX_PIXELS limits.
warnings.filterwarnings("ignore", module=r"PIL\.")
# Blocks over 32 MiB are unmapped when they are freed. glibc would keep smaller ones in the arena
# of each thread, which multiplies the decoding budget by the thread count.
Image.core.set_block_size(128 << 20)

Pixels = NDArray[np.uint8]  # (height, width, 3)


@dataclass(frozen=True)
class ResizeCrop:
    """An optional centre crop, followed by a bicubic resize.

    Args:
        size: The output's size in pixels.
        crop: The fraction of the largest centre crop that has the aspect ratio of `size`, or None
            for the whole image.
    """

    size: Size = DEFAULT_SIZE
    crop: float | None = None

    def apply(self, image: Image.Image) -> Image.Image:
        """Return `image`, cropped and resized."""
        box, (height, width) = None, get_height_width(self.size)
        if self.crop is not None:
            box_width = min(image.width, image.height * width / height) * self.crop
            box_height = min(image.height, image.width * height / width) * self.crop
            left, top = (image.width - box_width) / 2, (image.height - box_height) / 2
            box = (left, top, left + box_width, top + box_height)
        return image.resize((width, height), Image.Resampling.BICUBIC, box)


def decode_image(content: bytes, name: str, resize_crop: ResizeCrop | None = None) -> Pixels:
    """Decode an image file and apply its EXIF rotation.

    Args:
        content: The file's bytes.
        name: The file's name, for error messages.
        resize_crop: The transform to apply, or None to keep the original size.

    Returns:
        uint8 RGB pixels, shape (H, W, 3).
    """
    return _process_image(
        content, name, lambda image: np.asarray(resize_crop.apply(image) if resize_crop else image)
    )


def validate_image(content: bytes, name: str) -> tuple[int, int]:
    """Raise the errors that `decode_image` would, in less time.

    Args:
        content: The file's bytes.
        name: The file's name, for error messages.

    Returns:
        The (height, width) after EXIF rotation.
    """
    _process_image(content, name, lambda image: None, draft=True)
    return read_image_size(content, name)


def read_image_size(content: bytes, name: str) -> tuple[int, int]:
    """Read an image's size from its header, without decoding its pixels.

    Args:
        content: The file's bytes.
        name: The file's name, for error messages.

    Returns:
        The (height, width) after EXIF rotation.
    """
    with _open_image(content, name) as image:
        # Pillow rotates a TIFF as it opens it. Orientations 5 to 8 exchange the axes.
        is_rotated = image.format != "TIFF" and _get_orientation(image) in (5, 6, 7, 8)
    return image.size if is_rotated else (image.height, image.width)


def _get_orientation(image: Image.Image) -> object:
    # The base class's method reads the header alone, where PNG's would decode the pixels again.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation)


def choose_size(
    image_sizes: Iterable[tuple[int, int] | None],
    crop: float | None,
    get_default_size: Callable[[], Size | None],
) -> Size:
    """Choose the size to store images at. Images that share a small size are not enlarged.

    Enlarging would spend the perturbation budget on pixels that no model receives.

    Args:
        image_sizes: Each image's (height, width).
        crop: The centre crop fraction, or None.
        get_default_size: Returns the models' input size, or None if it is unknown.

    Returns:
        The size in pixels.
    """
    sizes = iter(image_sizes)
    first = next(sizes, None)
    if first is None or max(first) >= DEFAULT_SIZE or any(size != first for size in sizes):
        return get_default_size() or DEFAULT_SIZE
    return normalize_size(first) if crop is None else max(1, round(min(first) * crop))


def count_tolerated_failures(image_count: int) -> int:
    """Return how many of `image_count` images may fail before the model is rejected."""
    return min(image_count - 1, max(1, int(MAX_FAILED_FRACTION * image_count)))


def encode_png(pixels: Pixels, strategy: int = zlib.Z_RLE) -> bytes:
    """Encode an image as PNG.

    Args:
        pixels: uint8 RGB pixels, shape (H, W, 3).
        strategy: The zlib strategy. Run-length encoding is smallest and fastest on noisy images.

    Returns:
        The file's bytes.
    """
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1, compress_type=strategy)
    return buffer.getvalue()


def _process_image[Result](
    content: bytes, name: str, function: Callable[[Image.Image], Result], draft: bool = False
) -> Result:
    """Apply `function` to the decoded RGB image, within the budget of all decoding threads."""
    with _open_image(content, name) as image:
        if draft:
            image.draft(None, (1, 1))
    with _decoding_budget.reserve(BYTES_PER_PIXEL * image.width * image.height):
        try:
            with _convert_errors(name):
                image.load()
                ImageOps.exif_transpose(image, in_place=True)
                image = _convert_to_rgb(image)
            return function(image)
        finally:
            image.close()  # frees the pixels before the reservation ends


@contextmanager
def _open_image(content: bytes, name: str) -> Iterator[Image.Image]:
    """Parse the header, and convert Pillow's errors in the block to `InputError`."""
    with _convert_errors(name):
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def _convert_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} exceeds the limit of {MAX_PIXELS:,} pixels.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{name} is not a readable image.") from error
    except Exception as error:  # Pillow's decoders raise many exception types
        raise InputError(f"{name} is not a readable image: {error}.") from error


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert in strips, since the intermediate copies take up to 24 bytes per pixel."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    converted, row_count = Image.new("RGB", image.size), max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, row_count):
        box = (0, top, image.width, min(top + row_count, image.height))
        converted.paste(_convert_strip(image.crop(box)), box)
    return converted


def _convert_strip(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # which `convert` would clip at 255, not scale
        max_value = 1 if image.mode == "F" else 65535
        values = np.asarray(image) / max_value
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError(f"its values are outside 0 to {max_value}")
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:  # composite on white, as an image viewer does
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
