"""Index each input once: the ranks divide the shards, and a file keeps the result."""

import gzip
import logging
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vea_dist.data.shard_discovery import ShardReference
from vea_dist.data.shard_index import ShardIndex, scan_shard
from vea_dist.progress import ProgressReporter
from vea_dist.storage import filesystem
from vea_dist.storage.file_version import get_file_version
from vea_dist.storage.json_document import hash_json

logger = logging.getLogger(__name__)

INDEX_FORMAT = 1  # part of the file name, so that another format is never read

# Applies a function from items to results, possibly to one partition of the items on each rank.
PartitionMapper = Callable[[Callable[[Sequence[Any]], list[Any]], Sequence[Any]], list[Any]]


@dataclass
class ShardIndexer:
    """Caches the indices of a command's inputs. Every rank must make the same calls.

    An index file is gzip-compressed text with a line for each shard: a hash of its location, its
    version, and its `ShardIndex` as JSON.

    Args:
        directories: Where index files are looked for. `save` writes to the first.
        map_partitions: Divides work among the ranks.
        is_writer: Whether this rank writes the files.
    """

    directories: Sequence[str] = ()
    map_partitions: PartitionMapper = lambda function, items: function(items)
    is_writer: bool = True
    _indices: dict[str, list[ShardIndex]] = field(default_factory=dict)  # by file name
    _versions: dict[str, list[str | None]] = field(default_factory=dict)  # as they were scanned
    _unsaved: set[str] = field(default_factory=set)

    def index_shards(self, location: str, references: Sequence[ShardReference]) -> list[ShardIndex]:
        """Return the index of each shard of the input `location`, scanning only new versions."""
        name = _get_file_name(location)
        if name not in self._indices:
            local = filter(filesystem.is_local, (reference.location for reference in references))
            versions = {path: get_file_version(path) for path in local}  # of this node's copy
            rows = self.map_partitions(partial(self._load_or_scan, name), references)
            shards = []
            for reference, (version, content, is_new) in zip(references, rows, strict=True):
                local_version = versions.get(reference.location, version)
                shards.append(ShardIndex.from_json(content, reference, local_version))
                if is_new:
                    self._unsaved.add(name)
            self._indices[name], self._versions[name] = shards, [row[0] for row in rows]
        return self._indices[name]

    def add_checksums(
        self, location: str, tasks: Sequence[tuple[ShardIndex, str, Callable[[], str]]]
    ) -> None:
        """Compute the checksums that the shards of the input `location` lack.

        Args:
            location: The input.
            tasks: Each checksum's shard, its key in `ShardIndex.checksums`, and its function.
        """
        if pending := [task for task in tasks if task[1] not in task[0].checksums]:
            checksums = self.map_partitions(_run_checks, [function for *_, function in pending])
            for (shard, key, _), checksum in zip(pending, checksums, strict=True):
                shard.checksums[key] = checksum
            self._unsaved.add(_get_file_name(location))

    def save(self) -> None:
        """Write the changed indices. Call it with a result, so that invalid input leaves none."""
        while self._unsaved and self.is_writer and self.directories:
            name = self._unsaved.pop()
            rows = zip(self._indices[name], self._versions[name], strict=True)
            lines = (_format_line(shard, version) for shard, version in rows if version)
            path = filesystem.join(self.directories[0], name)
            filesystem.write_atomic_or_empty(path, _compress_lines(lines))

    def _load_or_scan(
        self, name: str, references: Sequence[ShardReference]
    ) -> list[tuple[str | None, bytes, bool]]:
        """Return each shard's version, its index as JSON, and whether it was scanned."""
        stored, rows, pending = self._read_file(name), [], {}
        for index, (location, _) in enumerate(references):
            version = get_file_version(location)
            stored_version, content = stored.get(_hash_location(location), ("", b""))
            rows.append((version, content, version != stored_version))
            if version != stored_version:
                pending[index] = bool(content)
                if content:
                    logger.warning("%s changed since it was indexed.", location)
        with ProgressReporter("index", len(pending), unit="shards") as progress:
            for index, has_changed in pending.items():
                content = scan_shard(references[index], has_changed).to_json()
                rows[index] = rows[index][0], content, True
                progress.advance(1)
        return rows

    def _read_file(self, name: str) -> dict[str, tuple[str, bytes]]:
        """Return each shard's version and JSON, by the hash of its location."""
        for directory in self.directories:
            if not filesystem.is_accessible_file(path := filesystem.join(directory, name)):
                continue
            try:
                lines = gzip.decompress(filesystem.read(path)).splitlines()
                rows = (line.split(b" ", 2) for line in lines)
                return {key.decode(): (version.decode(), content) for key, version, content in rows}
            except (gzip.BadGzipFile, zlib.error, EOFError, ValueError):
                logger.warning("Ignoring the damaged index %s.", path)
        return {}


def _run_checks(functions: Sequence[Callable[[], str]]) -> list[str]:
    checksums = []
    with ProgressReporter("check", len(functions), unit="shards") as progress:
        for function in functions:
            checksums.append(function())
            progress.advance(1)
    return checksums


def _hash_location(location: str) -> str:
    return hash_json([INDEX_FORMAT, filesystem.make_absolute(location)])[:16]


def _get_file_name(location: str) -> str:
    return f".vea-index-{_hash_location(location)}.gz"


def _format_line(shard: ShardIndex, version: str) -> bytes:
    return f"{_hash_location(shard.location)} {version} ".encode() + shard.to_json() + b"\n"


def _compress_lines(lines: Iterable[bytes]) -> bytes:
    compressor = zlib.compressobj(level=1, wbits=31)  # gzip, whose CRC-32 detects damage
    return b"".join(map(compressor.compress, lines)) + compressor.flush()
