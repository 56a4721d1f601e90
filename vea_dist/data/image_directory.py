"""A directory of image files: discovery and sample keys."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from vea_dist.data import images
from vea_dist.errors import InputError, format_truncated_list
from vea_dist.storage import filesystem

# Image formats that cannot be decoded. They raise an error instead of being skipped silently.
UNSUPPORTED_SUFFIXES = ("heic", "heif", "jxl", "jp2", "dng", "cr2", "nef", "arw")
MAX_KEY_LENGTH = 80


def get_suffix(name: str) -> str:
    """Return the lower-case extension of `name`, without the dot."""
    return PurePosixPath(name).suffix.lower().removeprefix(".")


def remove_suffix(name: str) -> str:
    """Return `name` without its extension, if that is an image format's."""
    return (
        name.rpartition(".")[0]
        if get_suffix(name) in images.SUFFIXES + UNSUPPORTED_SUFFIXES
        else name
    )


def is_hidden(name: str) -> bool:
    """Return whether the base name `name` is a dot file or an operating system directory."""
    return name.startswith((".", "__MACOSX", "@eaDir")) or name == "lost+found"


def find_images(source: str, file_names: list[str] | None = None) -> tuple[list[str], list[str]]:
    """List the files below a directory, except hidden ones.

    Args:
        source: The directory's path or URL.
        file_names: The files' relative paths, if the caller has listed them already.

    Returns:
        The relative paths of the images, and of the other files.
    """
    if not filesystem.is_directory(source):
        problem = "is not a directory" if filesystem.exists(source) else "does not exist"
        raise InputError(f"{source} {problem}.")
    image_names: list[str] = []
    other_names: list[str] = []
    for name in file_names or filesystem.walk(source, exclude=is_hidden):
        (other_names if remove_suffix(name) == name else image_names).append(name)
    if not image_names:
        hint = f": only {format_truncated_list(other_names)}" if other_names else ""
        raise InputError(f"{source} contains no images{hint}.")
    return image_names, other_names


def create_keys(names: Sequence[str]) -> list[str]:
    """Create unique sample keys without dots and slashes, at which webdataset splits.

    Args:
        names: The images' relative paths.

    Returns:
        One key for each name.
    """
    stems = [PurePosixPath(remove_suffix(name)).name for name in names]
    stem_counts = Counter(stem.casefold() for stem in stems)
    keys = []
    for name, stem in zip(names, stems, strict=True):
        key = re.sub(r"[^A-Za-z0-9_-]+|-{2,}", "_", stem).lstrip("_")[:MAX_KEY_LENGTH]
        # A stem with two dashes always gets a checksum, so that keys cannot collide.
        if key != stem or "--" in stem or stem_counts[stem.casefold()] > 1:
            checksum = hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()
            key = f"{key or 'image'}--{checksum[:12]}"
        keys.append(key)
    return keys
