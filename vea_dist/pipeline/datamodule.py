"""Shards to batches: partitioned over the ranks, read once, and prefetched."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched, islice
from typing import Protocol, Self, runtime_checkable

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from vea_dist.concurrency import prefetch
from vea_dist.data.dataset import ShardDataset
from vea_dist.data.shard_index import IndexEntry
from vea_dist.data.tar_format import EncodedSample
from vea_dist.distributed.context import partition
from vea_dist.storage.json_document import hash_json

Batches = Mapping[int, Sequence[IndexEntry]]  # by batch index


@dataclass
class ImageBatch:
    """Decoded images with their metadata.

    Attributes:
        index: The batch's position in the dataset, on whichever rank it is processed.
        samples: Each image's key, label and metadata.
        pixels: uint8, shape (B, 3, H, W).
    """

    index: int
    samples: list[EncodedSample]
    pixels: Tensor

    @property
    def keys(self) -> list[str]:
        return [sample.key for sample in self.samples]

    @property
    def labels(self) -> list[int]:
        """The class indices, or an empty list if the dataset has none."""
        return [sample.label for sample in self.samples if sample.label is not None]

    def to(self, device: torch.device) -> Self:
        return replace(self, pixels=self.pixels.to(device))


@runtime_checkable
class ResumableWriter(Protocol):
    """A callback that has stored some batches' output already."""

    def get_pending_batches(self, entries: Sequence[IndexEntry], batch_size: int) -> Batches: ...


class ShardDataModule(LightningDataModule):
    """Streams webdataset shards as `ImageBatch` objects for `Trainer.predict`.

    Each image goes to exactly one rank, without padding. Batches that a writer among the Trainer's
    callbacks has already stored are skipped.

    Args:
        data: A directory, glob or brace pattern of shards, or an open dataset.
        batch_size: Images per batch, and so per output shard of a `ShardWriter`.
        limit: Use a fixed random sample of this many images.
        keys: Use only the images with these keys.
    """

    def __init__(
        self,
        data: str | os.PathLike[str] | ShardDataset,
        batch_size: int = 8,
        limit: int | None = None,
        keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.dataset = (
            data if isinstance(data, ShardDataset) else ShardDataset.open(os.fspath(data))
        )
        self.batch_size = batch_size
        self.entries = (
            self.dataset.select_entries(keys)
            if keys
            else self.dataset.sample_entries(limit, "limit")
        )
        self.subset = hash_keys(keys)
        self.local_image_count = 0  # in this rank's pending batches

    def setup(self, stage: str) -> None:
        """Validate the selected images, so that a damaged one is found before any work."""
        self.dataset.compute_checksum(self.entries)

    def predict_dataloader(self) -> Iterator[ImageBatch]:
        """Return this rank's batches. It has no length, since ranks may have unequal counts."""
        assert self.trainer is not None
        batches = split_into_batches(self.entries, self.batch_size)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, ResumableWriter):
                batches = callback.get_pending_batches(self.entries, self.batch_size)
        local = dict(
            partition(list(batches.items()), self.trainer.global_rank, self.trainer.world_size)
        )
        self.local_image_count = sum(map(len, local.values()))
        return prefetch(read_batches(self.dataset, local))


def hash_keys(keys: Sequence[str] | None) -> str | None:
    """Return the fingerprint's `subset` for a selection of images."""
    return hash_json(sorted(keys)) if keys else None


def split_into_batches(entries: Sequence[IndexEntry], batch_size: int) -> Batches:
    return dict(enumerate(batched(entries, batch_size, strict=False)))


def read_batches(dataset: ShardDataset, batches: Batches) -> Iterator[ImageBatch]:
    """Decode `batches` in a single pass over the shards that hold them."""
    decoded = dataset.read([entry for entries in batches.values() for entry in entries])
    for index, entries in batches.items():
        samples, arrays = zip(*islice(decoded, len(entries)), strict=True)
        # With NumPy: on a prefetching thread, torch would start a second thread pool.
        pixels = torch.from_numpy(np.stack(arrays).transpose(0, 3, 1, 2).copy())
        yield ImageBatch(index, list(samples), pixels)
