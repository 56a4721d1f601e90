"""The interface of the inputs of `vea prepare`, and the decoding that they share."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from vea_dist.data import images
from vea_dist.data.class_index import ClassIndex
from vea_dist.data.images import Pixels, ResizeCrop
from vea_dist.data.labels import ImageLabel
from vea_dist.errors import InputError
from vea_dist.image_size import get_height_width

MAX_CACHE_BYTES = 150 << 20  # the decoded pixels of 1000 images at the default size


class SourceImage(NamedTuple):
    """One encoded image. `read` is thread-safe, and raises `InputError` if it is unreadable."""

    name: str
    location: str  # for error messages
    read: Callable[[], bytes]

    def compute_checksum(self) -> str:
        """Return the SHA-256 hex digest of the encoded image."""
        return hashlib.sha256(self.read()).hexdigest()


class SourceLabels(NamedTuple):
    """A label for each image, or None for one to skip, and the class names if they are known."""

    labels: Sequence[ImageLabel | None]
    class_names: list[str]


class ImageSource(Protocol):
    """Encoded images in a fixed order.

    Attributes:
        names: A unique name for each image, which does not depend on the source's location.
    """

    names: list[str]

    def iter_images(self, names: Iterable[str]) -> Iterator[SourceImage]:
        """Yield the images with `names`, which must be in the source's order."""

    def read_labels(self, classes: ClassIndex, skip_unlisted: bool) -> SourceLabels:
        """Return the labels that the source itself holds. All are empty if it holds none."""

    def list_class_directories(self) -> list[str]:
        """Return the names of the top-level directories that contain images."""


def read_classes(classes: str | None, source: ImageSource, location: str) -> ClassIndex:
    """Resolve the option `classes`.

    Args:
        classes: The location of a class list, "sorted", or None.
        source: The images, whose directories are the classes if `classes` is "sorted".
        location: The location of `source`, for the error message.

    Returns:
        The classes.
    """
    if (classes or "").lower() != "sorted":
        return ClassIndex(classes)
    if not (directories := source.list_class_directories()):
        raise InputError(f"classes=sorted needs class directories, but {location} has none.")
    return ClassIndex.from_names(directories)


def iter_image_sizes(source_images: Iterable[SourceImage]) -> Iterator[tuple[int, int]]:
    """Yield each image's (height, width), decoding it only if its header has a new size.

    Args:
        source_images: The images.

    Returns:
        The sizes. Each one is the size of at least one readable image.
    """
    size = None
    for image in source_images:
        with suppress(InputError):
            content = image.read()
            if size is None or images.read_image_size(content, image.name) != size:
                size = images.validate_image(content, image.name)
            yield size


class ImageDecoder:
    """Validates and decodes images, caching the first ones to decode them only once.

    Args:
        names: The names of the images that will be decoded, in order.
        resize_crop: The transform to apply to each image.
    """

    def __init__(self, names: list[str], resize_crop: ResizeCrop) -> None:
        self.resize_crop = resize_crop
        self._cached_names = set(
            names[: MAX_CACHE_BYTES // (3 * math.prod(get_height_width(resize_crop.size)))]
        )
        self._cache: dict[str, Pixels] = {}

    def validate_and_hash(self, image: SourceImage) -> str | InputError:
        """Return the SHA-256 hex digest of `image`, or the error if it is unreadable."""
        try:
            content = image.read()
            if image.name in self._cached_names:
                pixels = images.decode_image(content, image.location, self.resize_crop)
                self._cache[image.name] = pixels
            else:
                images.validate_image(content, image.location)
        except InputError as error:
            return error
        return hashlib.sha256(content).hexdigest()

    def read_pixels(self, image: SourceImage) -> Pixels:
        """Return the resized uint8 pixels of `image`, shape (H, W, 3)."""
        if image.name in self._cache:
            return self._cache.pop(image.name)
        return images.decode_image(image.read(), image.location, self.resize_crop)
