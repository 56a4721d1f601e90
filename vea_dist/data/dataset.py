"""A dataset of webdataset shards, indexed in full. Only the images in use are read."""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from vea_dist.concurrency import map_in_threads
from vea_dist.data import images, shard_reader
from vea_dist.data.images import Pixels, ResizeCrop
from vea_dist.data.sampling import sample_keys
from vea_dist.data.shard_discovery import resolve_shards
from vea_dist.data.shard_index import SHA256, IndexEntry, ShardIndex
from vea_dist.data.shard_indexer import ShardIndexer
from vea_dist.data.tar_format import EncodedSample
from vea_dist.errors import InputError, format_truncated_list, make_class_count_error
from vea_dist.image_size import Size, format_size, get_height_width, normalize_size
from vea_dist.storage.fingerprint_schemas import AttackFingerprint
from vea_dist.storage.json_document import hash_json
from vea_dist.storage.schemas import Manifest, RunFingerprint

SAMPLE_CHECKSUM_PREFIX = "sample:"


@dataclass
class ShardDataset:
    """An index of shards, written by vea-dist or by another tool. Create it with `open`."""

    location: str
    manifest: Manifest | None
    entries: list[IndexEntry]
    resize_crop: ResizeCrop
    is_resized: bool  # whether the stored images already have the final size
    shards: dict[str, ShardIndex] = field(default_factory=dict)  # by location
    indexer: ShardIndexer = field(default_factory=ShardIndexer)

    @classmethod
    def open(
        cls,
        location: str,
        size: Size | None = None,
        crop: float | None = None,
        indexer: ShardIndexer | None = None,
        get_default_size: Callable[[], Size | None] = lambda: None,
    ) -> "ShardDataset":
        """Index the shards, and validate their structure, keys and labels.

        Args:
            location: A directory, a manifest, a shard, or a glob or brace pattern.
            size: The size to resize to, or None to choose one.
            crop: The centre crop fraction, or None.
            indexer: The cache of indices.
            get_default_size: Returns the models' input size, or None if it is unknown.

        Returns:
            The indexed dataset.
        """
        manifest, references = resolve_shards(location)
        indexer = indexer or ShardIndexer()
        indices = indexer.index_shards(location, references)
        entries = [entry for index in indices for entry in index.entries]
        _check_entries(entries, location)
        if not manifest:
            sizes = (image_size for index in indices for image_size in index.image_sizes)
            resize_crop = ResizeCrop(
                size or images.choose_size(sizes, crop, get_default_size), crop
            )
        else:
            resize_crop = ResizeCrop(manifest.settings.size, manifest.settings.crop)
            if size not in (None, resize_crop.size) or crop not in (None, resize_crop.crop):
                raise InputError(
                    f"{location} is prepared already: set size and crop in `vea prepare`."
                )
        shards = {index.location: index for index in indices}
        return cls(location, manifest, entries, resize_crop, manifest is not None, shards, indexer)

    def without_resizing(self) -> "ShardDataset":
        """Return the dataset with resizing disabled, since resizing weakens a perturbation."""
        if self.is_resized:
            return self
        first = next(self.iter_samples(self.entries[:1]))
        size = normalize_size(images.validate_image(first.image, first.name))
        return replace(self, resize_crop=ResizeCrop(size), is_resized=True)

    @property
    def is_labelled(self) -> bool:
        """Whether the images have labels."""
        return self.entries[0].label is not None

    @property
    def is_model_labelled(self) -> bool:
        """Whether the labels are, or will be, the surrogates' predictions."""
        return not self.is_labelled or bool(
            self.manifest and self.manifest.labels == "model-labelled"
        )

    @property
    def directory(self) -> str:
        """The directory of the first shard, which holds the manifest if there is one."""
        return posixpath.dirname(self.entries[0].shard)

    @property
    def attack_settings(self) -> AttackFingerprint | None:
        """The settings of the attack that wrote the shards, or None for clean shards."""
        settings = self.manifest and self.manifest.settings
        return settings if isinstance(settings, AttackFingerprint) else None

    def compute_checksum(
        self, entries: Sequence[IndexEntry] | None = None, stored: str | None = None
    ) -> str:
        """Validate the images in use, and return a checksum that changes if one of them does.

        The work is divided among the ranks, and done once for each version of a shard.

        Args:
            entries: The images in use, in stored order, or None for all.
            stored: The checksum that the result will be compared with, if there is one.

        Returns:
            A hash of every shard's SHA-256. For a part of an input without a manifest, a hash of
            those samples alone, unless `stored` is of the first kind, as in format 1.
        """
        entries, shards = self.entries if entries is None else entries, self.shards.values()
        if self.manifest:  # whose checksums validate the images
            self._hash_shards(shard for shard, _ in self._group_by_shard(entries))
            return hash_json([shard.expected.sha256 for shard in shards if shard.expected])
        checksum = SAMPLE_CHECKSUM_PREFIX + self._hash_samples(entries)
        is_partial = len(entries) < sum(len(shard.entries) for shard in shards)
        if is_partial and (stored is None or stored.startswith(SAMPLE_CHECKSUM_PREFIX)):
            return checksum
        self._hash_shards(shards)
        return hash_json([shard.checksums[SHA256] for shard in shards])

    def compute_fingerprint(
        self, entries: Sequence[IndexEntry], stored: RunFingerprint | None = None
    ) -> dict[str, Any]:
        """Return the fields that determine the pixels of `entries`: `data`, `size` and `crop`."""
        checksum = self.compute_checksum(entries, stored.settings.get("data") if stored else None)
        return {"data": checksum} | asdict(self.resize_crop)

    def sample_entries(self, count: int | None, seed: str) -> list[IndexEntry]:
        """Select a random subset that does not depend on the stored order.

        Args:
            count: The subset's size, or None for all images.
            seed: The seed of the random number generator.

        Returns:
            The selected entries, in stored order.
        """
        return self.select_entries(sample_keys([entry.key for entry in self.entries], count, seed))

    def select_entries(self, keys: Iterable[str]) -> list[IndexEntry]:
        """Return the entries with `keys` in stored order. A missing key raises `InputError`."""
        requested_keys = set(keys)
        selected = [entry for entry in self.entries if entry.key in requested_keys]
        if missing := sorted(requested_keys - {entry.key for entry in selected}):
            raise InputError(
                f"{self.location} has no image with the key {format_truncated_list(missing)}."
            )
        return selected

    def validate_class_count(self, class_count: int, model_name: str) -> None:
        """Raise `InputError` unless the labels fit a model.

        Args:
            class_count: The model's class count.
            model_name: The model's name, for the error message.
        """
        if self.manifest and (stored_count := self.manifest.classes) not in (None, class_count):
            subject = f"The labels of {self.location}"
            raise make_class_count_error(model_name, class_count, subject, stored_count)
        for entry in self.entries:
            if entry.label is not None and not 0 <= entry.label < class_count:
                raise InputError(
                    f"The label {entry.label} of {entry.name} is out of range: "
                    f"{model_name} has the classes 0 to {class_count - 1}."
                )

    def read(self, entries: Sequence[IndexEntry]) -> Iterator[tuple[EncodedSample, Pixels]]:
        """Stream and decode images, reading each shard once.

        Args:
            entries: The entries to read, in stored order.

        Returns:
            Each sample with its uint8 pixels, shape (H, W, 3).
        """
        return map_in_threads(self._decode_sample, self.iter_samples(entries))

    def iter_samples(self, entries: Iterable[IndexEntry]) -> Iterator[EncodedSample]:
        """Yield the samples of `entries`, which must be in stored order, without decoding them."""
        for shard, shard_entries in self._group_by_shard(entries):
            yield from shard_reader.iter_samples(shard, shard_entries)

    def _group_by_shard(
        self, entries: Iterable[IndexEntry]
    ) -> Iterator[tuple[ShardIndex, list[IndexEntry]]]:
        for location, shard_entries in groupby(entries, key=lambda entry: entry.shard):
            yield self.shards[location], list(shard_entries)

    def _hash_shards(self, shards: Iterable[ShardIndex]) -> None:
        tasks = [(shard, SHA256, partial(shard_reader.hash_shard, shard)) for shard in shards]
        self.indexer.add_checksums(self.location, tasks)
        for shard, *_ in tasks:
            shard.check_manifest()

    def _hash_samples(self, entries: Iterable[IndexEntry]) -> str:
        validate = shard_reader.validate_and_hash_samples
        tasks = [
            (shard, hash_json([entry.key for entry in group]), partial(validate, shard, group))
            for shard, group in self._group_by_shard(entries)
        ]
        self.indexer.add_checksums(self.location, tasks)
        return hash_json([shard.checksums[key] for shard, key, _ in tasks])

    def _decode_sample(self, sample: EncodedSample) -> tuple[EncodedSample, Pixels]:
        pixels = images.decode_image(
            sample.image, sample.name, None if self.is_resized else self.resize_crop
        )
        if pixels.shape[:2] != get_height_width(size := self.resize_crop.size):
            raise InputError(
                f"The images in {self.location} must all have {format_size(size)}, but "
                f"{sample.name} has {format_size(pixels.shape[:2])}."
            )
        return sample, pixels


def _check_entries(entries: list[IndexEntry], location: str) -> None:
    if not entries:
        raise InputError(f"{location} contains no images.")
    if repeated := [
        key for key, count in Counter(entry.key for entry in entries).items() if count > 1
    ]:
        raise InputError(
            f"Keys must be unique, but {location} repeats {format_truncated_list(repeated)}."
        )
    unlabelled = [entry.key for entry in entries if entry.label is None]
    if 0 < len(unlabelled) < len(entries):
        raise InputError(
            f"Some images in {location} have no .cls file: {format_truncated_list(unlabelled)}. "
            "Their JSON has no label either."
        )
