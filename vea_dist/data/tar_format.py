"""Serialise one webdataset shard, and parse it with validation."""

import io
import json
import re
import reprlib
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

from vea_dist.data import images, tar_headers
from vea_dist.errors import InputError
from vea_dist.storage import filesystem

# The standard library's module for each compression format, by the pattern of its first bytes.
_COMPRESSION_MODULES = {
    rb"\x1f\x8b\x08": "gzip",
    rb"BZh\d1AY&SY": "bz2",
    rb"\xfd7zXZ|\x5d\x00\x00\x80": "lzma",
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": "compression.zstd",
}
_METADATA_NAME = re.compile(r"\..*|__.*__")
JSON_LABEL_FIELDS = ("label", "cls", "class")


@dataclass(frozen=True)
class EncodedSample:
    """One sample of a shard, with its image still encoded.

    Args:
        key: The sample key, unique in the dataset.
        image: The image file's bytes.
        label: The true class, or None.
        meta: The content of the sample's JSON member.
    """

    key: str
    image: bytes
    label: int | None
    meta: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The original file's name. timm's shards call it `filename`."""
        return str(self.meta.get("name") or self.meta.get("filename") or self.key)

    @property
    def target(self) -> int | None:
        """The target class, or None."""
        target = self.meta.get("target")
        return target if isinstance(target, int) else None

    @property
    def unchanged(self) -> bool:
        """Whether the attack stored this image without a perturbation."""
        return self.meta.get("unchanged") is True


def pack_shard(samples: Iterable[EncodedSample]) -> bytes:
    """Serialise samples deterministically.

    Args:
        samples: Samples with PNG images.

    Returns:
        The tar file's bytes.
    """
    from webdataset import TarWriter  # imports torch, which is slow to import

    buffer = io.BytesIO()
    with TarWriter(buffer, encoder=False, mtime=0, format="PAX_FORMAT") as writer:
        for sample in samples:
            meta = json.dumps(sample.meta | {"name": sample.name}).encode()
            label = {} if sample.label is None else {"cls": str(sample.label).encode()}
            writer.write({"__key__": sample.key, "png": sample.image, "json": meta} | label)
    return buffer.getvalue()


def unpack_shard(stream: filesystem.HashingRangeReader) -> Iterator[EncodedSample]:
    """Parse a shard. Nothing in it is unpickled or executed.

    Args:
        stream: The tar file, which may be compressed.

    Returns:
        The samples in stored order, with their images still encoded.
    """
    from webdataset.tariterators import group_by_keys

    try:
        for files in group_by_keys(
            _iter_members(io.BufferedReader(stream, filesystem.BLOCK_BYTES))
        ):
            yield _parse_sample(files)
    except (tarfile.TarError, RecursionError) as error:
        raise InputError(f"{stream.location} is truncated or corrupt: {error}.") from error
    except ValueError as error:
        raise InputError(f"{stream.location}: {error.args[0]}") from error


def locate_samples(
    file: io.BufferedIOBase, read_images: bool = True
) -> Iterator[tuple[EncodedSample, int, int]]:
    """Parse an uncompressed shard as `unpack_shard` does, skipping the members that are not used.

    Args:
        file: The tar file, or a range of it that starts at a sample.
        read_images: Whether to read the images. Otherwise each sample's `image` is empty.

    Returns:
        Each sample, with the start and the end of its byte range.

    Raises:
        UnsupportedTarError: If only `unpack_shard` can read the shard, or describe its fault.
    """
    suffixes = ("cls", "json", *(images.SUFFIXES if read_images else ()))
    members = tar_headers.iter_members(file, lambda name: name.lower().endswith(suffixes))
    for key, group in groupby(_split_names(members), key=lambda row: row[0]):
        rows = list(group)
        files: dict[str, Any] = {suffix: member.content for _, suffix, member in rows}
        if len(files) < len(rows):
            raise tar_headers.UnsupportedTarError
        try:
            sample = _parse_sample(files | {"__key__": key})
        except (ValueError, RecursionError) as error:
            raise tar_headers.UnsupportedTarError from error
        yield sample, rows[0][2].start, rows[-1][2].end


def _split_names(
    members: Iterable[tar_headers.Member],
) -> Iterator[tuple[str, str, tar_headers.Member]]:
    """Yield each member with its key and lower-case suffix, as webdataset splits its name."""
    for member in members:
        directory, slash, name = member.name.rpartition("/")
        if not name or member.name.startswith("/") or ".." in member.name.split("/"):
            raise tar_headers.UnsupportedTarError
        stem, dot, suffix = name.partition(".")
        if dot and not _METADATA_NAME.fullmatch(name):
            yield directory + slash + stem, suffix.lower(), member


class _SizeLimitedTarInfo(tarfile.TarInfo):
    """Checks each size before tarfile reads that much, for its own extended headers too."""

    def __setattr__(self, field: str, value: Any) -> None:
        if field == "size" and not 0 <= value <= images.MAX_BYTES:
            raise InputError(f"{self.name} exceeds the limit of {images.MAX_BYTES >> 20} MiB.")
        super().__setattr__(field, value)


class _DecompressingReader:
    """tarfile's own stream decompression reads one frame only, and skips gzip's checksum."""

    def __init__(self, file: io.BufferedReader) -> None:
        self.file = file
        for pattern, module in _COMPRESSION_MODULES.items():
            if re.match(pattern, file.peek()):
                self.file = import_module(module).open(file)

    def read(self, size: int) -> bytes:
        try:
            return self.file.read(size)
        except (InputError, filesystem.StorageError, MemoryError):
            raise
        except Exception as error:  # each decompressor has its own exception types
            raise tarfile.ReadError(error) from error


def _iter_members(file: io.BufferedReader) -> Iterator[dict[str, Any]]:
    reader: Any = _DecompressingReader(file)
    # webdataset's own expander has no limit on a member's size, and ignores truncation.
    with tarfile.open(fileobj=reader, mode="r|", tarinfo=_SizeLimitedTarInfo) as archive:
        while member := archive.next():
            path = PurePosixPath(member.name)
            is_metadata = _METADATA_NAME.fullmatch(path.name)
            if not member.isdir() and not is_metadata:
                if not member.isreg():
                    raise InputError(
                        f"{member.name} is a link. Pack with tar -h --hard-dereference."
                    )
                if path.is_absolute() or ".." in path.parts:
                    raise InputError(f"the name {member.name} points outside the shard.")
                content = archive.extractfile(member)
                assert content is not None
                yield {"fname": member.name, "data": content.read(), "__url__": ""}
            archive.members.clear()  # type: ignore[attr-defined]
        tar_stream: Any = archive.fileobj
        # tarfile has read the first of the two empty blocks that end an archive.
        padding = tar_stream.read(filesystem.BLOCK_BYTES)
        remainder = iter(lambda: tar_stream.read(filesystem.BLOCK_BYTES), b"")
        if len(padding) < tarfile.BLOCKSIZE or any(padding) or any(map(any, remainder)):
            raise tarfile.ReadError("the end-of-archive marker is missing or followed by data")
    while file.read(filesystem.BLOCK_BYTES):  # so that the checksum covers every byte
        pass


def _parse_sample(files: dict[str, Any]) -> EncodedSample:
    key = files["__key__"]
    image_suffixes = [suffix for suffix in images.SUFFIXES if suffix in files]
    if len(image_suffixes) != 1:
        member_names = ", ".join(
            f"{key}.{suffix}" for suffix in files if not suffix.startswith("__")
        )
        raise InputError(
            f"a sample needs one image, such as {key}.jpg, but this one has {member_names}. "
            f"Its files must be adjacent, and its key ends at the first dot."
        )
    try:
        meta = json.loads(files.get("json", "{}"))
    except ValueError as error:
        raise InputError(f"{key}.json is not JSON.") from error
    meta = meta if isinstance(meta, dict) else {}
    return EncodedSample(key, files[image_suffixes[0]], _parse_label(files, meta), meta)


def _parse_label(files: dict[str, Any], meta: dict[str, Any]) -> int | None:
    """Return the label in the .cls file or in the JSON. All integer labels must agree."""
    key = files["__key__"]
    try:
        labels = {f"{key}.cls": int(files["cls"])} if "cls" in files else {}
    except ValueError as error:
        raise InputError(f"{key}.cls is not a whole number.") from error
    values = {
        f"the field {name!r} of {key}.json": meta[name]
        for name in JSON_LABEL_FIELDS
        if meta.get(name) is not None
    }
    labels |= {
        origin: int(value)
        for origin, value in values.items()
        if type(value) in (int, float) and value.is_integer()
    }
    if len(set(labels.values())) > 1:
        conflict = " and ".join(f"{origin} is {label}" for origin, label in labels.items())
        raise InputError(f"the labels of a sample conflict: {conflict}.")
    if values and not labels:
        origin, value = next(iter(values.items()))
        raise InputError(
            f"{origin} is {reprlib.repr(value)}, not an integer. Store the class index there or in "
            f"{key}.cls, or remove the field to let the surrogates label the images."
        )
    return next(iter(labels.values()), None)
