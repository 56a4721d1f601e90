"""A directory of image files as a dataset. Its pixels are never resampled."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from vea_dist.concurrency import map_in_threads
from vea_dist.data import image_directory, images
from vea_dist.data.dataset import ShardDataset
from vea_dist.data.images import Pixels, ResizeCrop
from vea_dist.data.shard_discovery import SHARD_SUFFIXES
from vea_dist.data.shard_index import IndexEntry
from vea_dist.data.tar_format import EncodedSample
from vea_dist.image_size import normalize_size
from vea_dist.progress import ProgressReporter
from vea_dist.storage import filesystem
from vea_dist.storage.json_document import hash_json

FileInfo = tuple[tuple[int, int], str]  # (height, width), and the SHA-256 of the file


def is_image_directory(location: str) -> bool:
    """Return whether `location` is a directory that contains image files and no shards."""
    if not filesystem.is_directory(location):
        return False
    names = filesystem.walk(location, exclude=image_directory.is_hidden)
    has_images = any(image_directory.remove_suffix(name) != name for name in names)
    return has_images and not any(name.lower().endswith(SHARD_SUFFIXES) for name in names)


def inspect_files(locations: Sequence[str]) -> list[FileInfo]:
    """Validate image files.

    Args:
        locations: The files' paths or URLs.

    Returns:
        Each file's image size and checksum.
    """

    def inspect_file(location: str) -> FileInfo:
        content = filesystem.read(location, limit=images.MAX_BYTES)
        return images.validate_image(content, location), hashlib.sha256(content).hexdigest()

    infos = []
    with ProgressReporter("check", len(locations)) as progress:
        for info in map_in_threads(inspect_file, locations):
            infos.append(info)
            progress.advance(1)
    return infos


@dataclass
class DirectoryDataset(ShardDataset):
    """Image files, which may differ in size. An entry's `shard` is the location of its file."""

    files_checksum: str = ""

    @classmethod
    def from_entries(
        cls, location: str, entries: Sequence[IndexEntry], infos: Sequence[FileInfo]
    ) -> Self:
        """Create the dataset, with images of equal size adjacent so that they share batches.

        Args:
            location: The directory's path or URL.
            entries: One entry for each file.
            infos: The result of `inspect_files` for `entries`.

        Returns:
            The dataset. Its `resize_crop.size` is the size of its first image.
        """
        rows = sorted(zip(entries, infos, strict=True), key=lambda row: row[1][0])
        checksum = hash_json(
            [(entry.key, entry.name, entry.label, entry.target, info) for entry, info in rows]
        )
        return cls(
            location=location,
            manifest=None,
            entries=[entry._replace(size=size) for entry, (size, _) in rows],
            files_checksum=checksum,
            resize_crop=ResizeCrop(normalize_size(rows[0][1][0])),
            is_resized=True,
        )

    @property
    def directory(self) -> str:
        return self.location

    def compute_checksum(
        self, entries: Sequence[IndexEntry] | None = None, stored: str | None = None
    ) -> str:
        return self.files_checksum

    def read(self, entries: Sequence[IndexEntry]) -> Iterator[tuple[EncodedSample, Pixels]]:
        return map_in_threads(_read_entry, entries)


def _read_entry(entry: IndexEntry) -> tuple[EncodedSample, Pixels]:
    content = filesystem.read(entry.shard, limit=images.MAX_BYTES)
    sample = EncodedSample(
        entry.key, content, entry.label, {"name": entry.name, "target": entry.target}
    )
    return sample, images.decode_image(content, entry.shard)
