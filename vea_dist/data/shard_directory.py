"""An output directory of shards: resumable, and safe with concurrent writers."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from vea_dist.concurrency import map_in_threads
from vea_dist.data import tar_format
from vea_dist.data.tar_format import EncodedSample
from vea_dist.errors import InputError, format_truncated_list
from vea_dist.storage import filesystem, fingerprint
from vea_dist.storage.clients import NotFoundError
from vea_dist.storage.fingerprint import FINGERPRINT_FILE, PROGRESS_DIRECTORY
from vea_dist.storage.fingerprint_schemas import Fingerprint
from vea_dist.storage.json_document import MAX_BYTES, parse_json
from vea_dist.storage.schemas import (
    MANIFEST_FILE,
    TIMING_FILE,
    Manifest,
    RunFingerprint,
    ShardCompletionRecord,
    ShardInfo,
    ShardStats,
)

SHARD_NAME_PATTERN = re.compile(r"(^|/)shard-\d{6,}\.tar$")
RECORD_NAME_PATTERN = re.compile(r"^\d{6,}\.json\Z")


class ShardDirectory:
    """An output directory in which shard `i` starts at image `i * shard_size`.

    The constructor writes nothing. It raises `InputError` if the directory has other settings.

    Args:
        directory: The directory's path or URL.
        settings: The current run's fingerprint.
        count: The total number of images.
        shard_size: The number of images per shard. A resumed run keeps its stored value.
        ignored: The fingerprint fields that may differ from the stored ones.
    """

    def __init__(
        self,
        directory: str,
        settings: Fingerprint,
        count: int,
        shard_size: int,
        ignored: Collection[str] = (),
    ) -> None:
        if filesystem.is_file(directory):
            raise InputError(f"{directory} is a file, but a directory is required.")
        self.directory, self.image_count = directory, count
        self.settings, self.ignored = settings, ignored
        self.progress_path = filesystem.join(directory, PROGRESS_DIRECTORY)
        self.manifest_path = filesystem.join(directory, MANIFEST_FILE)
        conflicts = self._list_reserved_files()  # listed first: shards follow the fingerprint
        if stored := fingerprint.read_directory_fingerprint(directory):
            fingerprint.check_settings_match(stored.settings, settings, directory, ignored)
        elif conflicts:
            raise InputError(
                f"{directory} already contains other shards or files: "
                f"{format_truncated_list(conflicts)}. Use a different --out."
            )
        self.shard_size = stored.shard_size if stored else shard_size
        self.shard_indices = range(-(-count // self.shard_size))
        self._has_fingerprint = False
        # An S3 listing has each record's MD5 digest as its ETag, so a known record needs no GET.
        self._records_by_md5: dict[str, ShardCompletionRecord] = {}

    def get_sample_range(self, shard_index: int) -> slice:
        """Return the range of image indices in shard `shard_index`."""
        start = shard_index * self.shard_size
        return slice(start, min(start + self.shard_size, self.image_count))

    def remove_damaged_shards(self) -> None:
        """Delete damaged shards, and the manifest if a shard is missing. Restore lost records."""
        records = self._read_records()
        is_complete = all(map(records.get, self.shard_indices))
        is_manifest_stale = not is_complete and filesystem.exists(self.manifest_path)
        if records or is_manifest_stale:
            self._write_fingerprint()
        if is_manifest_stale:
            filesystem.remove(self.manifest_path)
        etags = filesystem.list_etags(self.progress_path) if records else {}
        for index, record in records.items():
            if record is None:
                filesystem.remove(filesystem.join(self.directory, _format_shard_name(index)))
            elif not record.work:  # possibly recomputed from the shard
                stored = self._read_stored_record(index, etags)
                if not stored or stored.shard != record.shard:
                    self._write_record(index, record)

    def list_pending_shards(self) -> list[int]:
        """Return the indices of the shards that are missing or damaged, changing nothing."""
        records = self._read_records()
        return [index for index in self.shard_indices if not records.get(index)]

    def write_shard(
        self, shard_index: int, samples: Sequence[EncodedSample], work: ShardStats | None = None
    ) -> None:
        """Write a shard and its completion record, unless another job already wrote it.

        Args:
            shard_index: The shard's index.
            samples: Its samples, with PNG images.
            work: The attack's statistics for these samples, if any.
        """
        self._write_fingerprint()
        content, name = tar_format.pack_shard(samples), _format_shard_name(shard_index)
        # The first copy is kept, so a completion record never describes another job's bytes.
        if filesystem.create_exclusive(filesystem.join(self.directory, name), content):
            sha256 = hashlib.sha256(content).hexdigest()
            shard = ShardInfo(name=name, count=len(samples), bytes=len(content), sha256=sha256)
            unchanged = _list_unchanged(samples)
            record = ShardCompletionRecord(shard=shard, work=work, unchanged=unchanged)
            self._write_record(shard_index, record)

    def read_completion_records(self) -> list[ShardCompletionRecord]:
        """Return every shard's record, in order. Raise `OSError` if a shard is pending."""
        records = [record for record in self._read_records().values() if record]
        if len(records) < len(self.shard_indices):
            raise OSError(f"{self.directory} is incomplete. Rerun the command to finish it.")
        return records

    def write_manifest(self, manifest: Manifest) -> None:
        """Write `manifest`, and delete the temporary files of killed processes."""
        manifest.write(self.manifest_path)
        for directory in (self.directory, self.progress_path):
            for name in filter(filesystem.is_temporary_name, filesystem.list_file_sizes(directory)):
                filesystem.remove(filesystem.join(directory, name))

    def _write_fingerprint(self) -> None:
        if not self._has_fingerprint:
            stored = fingerprint.create_or_verify_fingerprint(
                self.progress_path, self.settings, self.directory, self.ignored, self.shard_size
            )
            self._check_shard_size(stored)
            self._has_fingerprint = True

    def _check_shard_size(self, stored: RunFingerprint | None) -> None:
        if stored and stored.shard_size != self.shard_size:
            raise OSError(
                f"Another job created {self.directory} with shard_size={stored.shard_size}. "
                f"Rerun the command to continue with that value."
            )

    def _list_reserved_files(self) -> list[str]:
        names, records = map(filesystem.list_file_sizes, (self.directory, self.progress_path))
        return [name for name in names if name.endswith((".tar", TIMING_FILE))] + [
            f"{PROGRESS_DIRECTORY}/{name}" for name in records if RECORD_NAME_PATTERN.match(name)
        ]

    def _write_record(self, shard_index: int, record: ShardCompletionRecord) -> None:
        location = filesystem.join(self.progress_path, _format_record_name(shard_index))
        filesystem.write_atomic_or_empty(location, content := record.to_json_bytes())
        self._parse_record(content, location)

    def _parse_record(self, content: bytes, location: str) -> ShardCompletionRecord:
        record = ShardCompletionRecord.validate_document(parse_json(content, location), location)
        self._records_by_md5[hashlib.md5(content, usedforsecurity=False).hexdigest()] = record
        return record

    def _read_stored_record(
        self, shard_index: int, etags: Mapping[str, str]
    ) -> ShardCompletionRecord | None:
        """Return a shard's stored record, or None if it is missing or its upload was cut off."""
        name = _format_record_name(shard_index)
        if record := self._records_by_md5.get(etags.get(name, "")):
            return record
        location = filesystem.join(self.progress_path, name)
        try:
            content = filesystem.read(location, MAX_BYTES)
        except NotFoundError:
            return None
        return self._parse_record(content, location) if content else None

    def _read_records(self) -> dict[int, ShardCompletionRecord | None]:
        """Return the record of each existing shard by index, or None if the shard is damaged."""
        sizes = filesystem.list_file_sizes(self.directory)
        indices = [index for index in self.shard_indices if _format_shard_name(index) in sizes]
        if indices and not self._has_fingerprint:  # another job may have written them meanwhile
            self._check_shard_size(
                fingerprint.verify_fingerprint(
                    self.progress_path, self.settings, self.directory, self.ignored
                )
            )
        etags = filesystem.list_etags(self.progress_path) if indices else {}
        records = map_in_threads(
            lambda index: self._read_record(index, sizes[_format_shard_name(index)], etags), indices
        )
        return dict(zip(indices, records, strict=True))

    def _read_record(
        self, shard_index: int, size: int, etags: Mapping[str, str]
    ) -> ShardCompletionRecord | None:
        record = self._read_stored_record(shard_index, etags)
        if record and record.shard.bytes == size:
            return record
        # The writer was killed before the record, or the shard has changed: parse all of it.
        name, span = _format_shard_name(shard_index), self.get_sample_range(shard_index)
        stream = filesystem.HashingRangeReader(filesystem.join(self.directory, name))
        try:
            samples = list(tar_format.unpack_shard(stream))
        except InputError:
            return None
        if len(samples) != span.stop - span.start:
            return None
        sha256 = stream.sha256.hexdigest()
        shard = ShardInfo(name=name, count=len(samples), bytes=size, sha256=sha256)
        return ShardCompletionRecord(shard=shard, unchanged=_list_unchanged(samples))


def remove_shard_directory(directory: str) -> None:
    """Delete the files that a `ShardDirectory` wrote, and `directory` if it is then empty."""
    progress_path = filesystem.join(directory, PROGRESS_DIRECTORY)
    shards = filter(SHARD_NAME_PATTERN.search, filesystem.list_file_sizes(directory))
    records = filter(RECORD_NAME_PATTERN.match, filesystem.list_file_sizes(progress_path))
    progress_files = [f"{PROGRESS_DIRECTORY}/{name}" for name in (*records, FINGERPRINT_FILE)]
    for name in (MANIFEST_FILE, *shards, *progress_files, PROGRESS_DIRECTORY):
        filesystem.remove(filesystem.join(directory, name))
    filesystem.remove(directory)


def _list_unchanged(samples: Iterable[EncodedSample]) -> list[str]:
    return [sample.name for sample in samples if sample.unchanged]


def _format_record_name(shard_index: int) -> str:
    return f"{shard_index:06d}.json"


def _format_shard_name(shard_index: int) -> str:
    return f"shard-{shard_index:06d}.tar"
