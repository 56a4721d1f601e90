"""Read selected samples of an indexed shard, and compute its checksums."""

import hashlib
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import batched

from vea_dist.concurrency import map_in_threads
from vea_dist.data import images, tar_format
from vea_dist.data.shard_index import IndexEntry, ShardIndex
from vea_dist.data.tar_format import EncodedSample
from vea_dist.data.tar_headers import UnsupportedTarError
from vea_dist.errors import InputError
from vea_dist.storage import filesystem
from vea_dist.storage.file_version import get_file_version

MAX_GAP_BYTES = 32 << 10  # unused bytes that are read to join two ranges
RANGES_PER_VERSION_CHECK = 4  # in an object store, a check is a request


def iter_samples(shard: ShardIndex, entries: Sequence[IndexEntry]) -> Iterator[EncodedSample]:
    """Yield the samples of `entries`, in stored order. A changed shard raises `InputError`."""
    stored = _read_ranges(shard, entries) if entries[0].end else _read_stream(shard)
    for entry in entries:
        sample = next((sample for sample in stored if sample.key == entry.key), None)
        if sample is None or sample.label != entry.label:
            raise _make_changed_error(shard)
        yield sample


def hash_shard(shard: ShardIndex) -> str:
    """Return the SHA-256 hex digest of the whole shard."""
    stream = filesystem.HashingRangeReader(shard.location)
    while stream.read(filesystem.BLOCK_BYTES):
        pass
    _check_version(shard)
    return stream.sha256.hexdigest()


def validate_and_hash_samples(shard: ShardIndex, entries: Sequence[IndexEntry]) -> str:
    """Return a digest of the samples of `entries`. An unreadable image raises `InputError`."""

    def hash_sample(sample: EncodedSample) -> bytes:
        images.validate_image(sample.image, f"{sample.name} in {shard.location}")
        metadata = json.dumps([sample.key, sample.label, sample.meta]).encode()
        return hashlib.sha256(metadata + sample.image).digest()

    digests = map_in_threads(hash_sample, iter_samples(shard, entries))
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _read_stream(shard: ShardIndex) -> Iterator[EncodedSample]:
    _check_version(shard)
    return tar_format.unpack_shard(filesystem.HashingRangeReader(shard.location))


def _read_ranges(shard: ShardIndex, entries: Sequence[IndexEntry]) -> Iterator[EncodedSample]:
    for ranges in batched(_merge_ranges(entries), RANGES_PER_VERSION_CHECK, strict=False):
        contents = [filesystem.read_range(shard.location, start, end) for start, end in ranges]
        _check_version(shard)
        for (start, end), content in zip(ranges, contents, strict=True):
            if len(content) > end - start:
                raise InputError(f"The server of {shard.location} does not support range requests.")
            with suppress(UnsupportedTarError):  # `iter_samples` reports the missing sample
                yield from (sample for sample, *_ in tar_format.locate_samples(io.BytesIO(content)))


def _merge_ranges(entries: Sequence[IndexEntry]) -> Iterator[tuple[int, int]]:
    start = end = entries[0].start
    for entry in entries:
        if entry.start - end > MAX_GAP_BYTES or end - start >= filesystem.BLOCK_BYTES:
            yield start, end
            start = entry.start
        end = entry.end
    yield start, end


def _check_version(shard: ShardIndex) -> None:
    if shard.version and get_file_version(shard.location) != shard.version:
        raise _make_changed_error(shard)


def _make_changed_error(shard: ShardIndex) -> InputError:
    return InputError(f"{shard.location} changed after it was indexed. Run the command again.")
