"""The index of one shard: its samples' keys, labels and byte ranges. No image is decoded."""

import io
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, repeat
from typing import Any, NamedTuple, Self

from vea_dist.data import images, tar_format, tar_headers
from vea_dist.data.shard_discovery import ShardReference
from vea_dist.data.tar_format import EncodedSample
from vea_dist.errors import InputError
from vea_dist.storage import filesystem
from vea_dist.storage.schemas import ShardInfo

SHA256 = "sha256"  # the key of the whole shard's checksum in `ShardIndex.checksums`
SIZE_SAMPLE_COUNT = 64  # the images of each shard that determine the default size
HEADER_BUFFER_BYTES = 8 << 10  # the headers and small members between two images
_COLUMNS = ("key", "name", "label", "target", "unchanged", "start", "end")


class IndexEntry(NamedTuple):
    """One sample's shard location, key, original file name, label and target class."""

    shard: str
    key: str
    name: str
    label: int | None
    target: int | None
    unchanged: bool = False
    start: int = 0  # the byte range, which is empty if the shard can only be streamed
    end: int = 0
    size: tuple[int, int] | None = None  # (height, width) of an image in a directory


@dataclass
class ShardIndex:
    """What is known about one version of a shard.

    Attributes:
        location: The shard's path or URL.
        entries: Its samples, in stored order.
        image_sizes: The distinct (height, width) of its first images. Empty with a manifest.
        checksums: The checksums computed so far, of the shard and of selections of its samples.
        expected: Its entry in the manifest.
        version: The file's version on this node, or None if its store reports none.
    """

    location: str
    entries: list[IndexEntry]
    image_sizes: list[tuple[int, int]]
    checksums: dict[str, str]
    expected: ShardInfo | None = None
    version: str | None = None

    def to_json(self) -> bytes:
        """Serialise the entries by column, without the location, which may hold a credential."""
        values = {name: [getattr(entry, name) for entry in self.entries] for name in _COLUMNS}
        extra = {"image_sizes": self.image_sizes, "checksums": self.checksums}
        return json.dumps(values | extra, separators=(",", ":")).encode()

    @classmethod
    def from_json(cls, content: bytes, reference: ShardReference, version: str | None) -> Self:
        """Parse the result of `to_json`, and compare it with the manifest."""
        # Equal values share an object, also between the clean and the adversarial index.
        values: dict[str, Any] = json.loads(content, parse_int=_parse_shared_int)
        for name in ("key", "name"):
            values[name] = map(sys.intern, values[name])
        columns = (values[name] for name in _COLUMNS)
        entries = list(map(IndexEntry, repeat(reference.location), *columns))
        sizes = [(height, width) for height, width in values["image_sizes"]]
        index = cls(
            reference.location, entries, sizes, values["checksums"], reference.expected, version
        )
        index.check_manifest()
        return index

    def check_manifest(self) -> None:
        """Raise `InputError` if the count, or the checksum if known, is not the manifest's."""
        if (expected := self.expected) and (
            expected.count != len(self.entries)
            or expected.sha256 != self.checksums.get(SHA256, expected.sha256)
        ):
            raise InputError(
                f"{self.location} does not match the count and checksum in its manifest. "
                f"Delete it, and run the command that wrote it again."
            )


_parse_shared_int = lru_cache(maxsize=1 << 14)(int)


def scan_shard(reference: ShardReference, has_changed: bool = False) -> ShardIndex:
    """Validate a shard's structure and labels, and index it.

    Args:
        reference: The shard.
        has_changed: Whether another version was indexed. A manifest's checksum is then verified.
    """
    (location, expected), checksums = reference, {}
    # A request for each header would take longer than downloading the images between them.
    is_read_in_full = not filesystem.is_local(location) or (
        expected and (has_changed or expected.bytes != filesystem.get_size(location))
    )
    try:
        stream = filesystem.HashingRangeReader(location) if is_read_in_full else None
        with _open_shard(location, stream) as file:
            entries = _create_entries(location, tar_format.locate_samples(file, read_images=False))
            tar_headers.check_end_of_archive(file)
    except (tar_headers.UnsupportedTarError, PermissionError, IsADirectoryError):
        stream = filesystem.HashingRangeReader(location)
        entries = _create_entries(location, ((s, 0, 0) for s in tar_format.unpack_shard(stream)))
    if stream:
        checksums[SHA256] = stream.sha256.hexdigest()
    sizes = [] if expected else _read_first_sizes(location, entries)
    return ShardIndex(location, entries, sizes, checksums)


def _open_shard(location: str, stream: filesystem.RangeReader | None) -> io.BufferedReader:
    if stream:
        return io.BufferedReader(stream, filesystem.BLOCK_BYTES)
    return io.BufferedReader(io.FileIO(filesystem.make_absolute(location)), HEADER_BUFFER_BYTES)


def _create_entries(
    location: str, samples: Iterable[tuple[EncodedSample, int, int]]
) -> list[IndexEntry]:
    return [
        IndexEntry(location, s.key, s.name, s.label, s.target, s.unchanged, start, end)
        for s, start, end in samples
    ]


def _read_first_sizes(location: str, entries: list[IndexEntry]) -> list[tuple[int, int]]:
    """Read image headers until they show that the images share no small size."""
    sizes: set[tuple[int, int]] = set()
    for sample in _iter_first_samples(location, entries[:SIZE_SAMPLE_COUNT]):
        with suppress(InputError):  # an unreadable image is an error only if it is used
            sizes.add(images.read_image_size(sample.image, sample.name))
        if len(sizes) > 1 or any(max(size) >= images.DEFAULT_SIZE for size in sizes):
            break
    return sorted(sizes)


def _iter_first_samples(location: str, entries: list[IndexEntry]) -> Iterator[EncodedSample]:
    if entries and entries[0].end and filesystem.is_local(location):
        with _open_shard(location, None) as file:
            yield from (s for s, *_ in islice(tar_format.locate_samples(file), len(entries)))
    else:
        stream = filesystem.HashingRangeReader(location)
        yield from islice(tar_format.unpack_shard(stream), len(entries))
