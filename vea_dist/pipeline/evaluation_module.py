"""Evaluation as a Lightning job: a batch of images in, each target's predicted classes out."""

import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from numpy.typing import NDArray

from vea_dist import rng
from vea_dist.concurrency import map_in_threads
from vea_dist.data.shard_index import IndexEntry
from vea_dist.distributed.context import DistributedContext
from vea_dist.errors import InputError
from vea_dist.models.targets import Target, predict_classes
from vea_dist.pipeline.datamodule import Batches, ImageBatch, split_into_batches
from vea_dist.runtime.batching import AdaptiveBatcher
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint import FINGERPRINT_FILE
from vea_dist.storage.fingerprint_schemas import EvaluationFingerprint
from vea_dist.storage.json_document import hash_json
from vea_dist.storage.schemas import PredictionChunk, RunFingerprint

CHUNK_NAME_PATTERN = r"(clean|adversarial)-[0-9a-f]+\.json"


@dataclass
class DatasetPredictions:
    """The predictions for the clean or the adversarial images, in key order."""

    classes: dict[str, list[int]]  # by target
    pixels_checksum: str


class _CompactChunk(NamedTuple):
    """A `PredictionChunk` without a Python object for each prediction."""

    keys: list[str]
    classes: NDArray[np.int32]  # shape (targets, images)
    image_hashes: NDArray[np.bytes_]


class EvaluationModule(LightningModule):
    """Predicts each image's class with each target.

    Args:
        targets: The models, by name.
        batch_size: Images per forward pass. It is halved when memory runs out.
        seed: Seeds randomised targets, together with `split` and each image's key.
        split: "clean" or "adversarial".
        on_progress: Called with the number of images in each finished batch.
    """

    def __init__(
        self,
        targets: Mapping[str, Target],
        batch_size: int,
        seed: int,
        split: str,
        on_progress: Callable[[float], None],
    ) -> None:
        super().__init__()
        self.targets, self.batcher = targets, AdaptiveBatcher(batch_size)
        self.seed, self.split, self.on_progress = seed, split, on_progress

    def predict_step(self, batch: ImageBatch, batch_idx: int) -> PredictionChunk:
        start_time, keys = time.perf_counter(), batch.keys
        classes = {name: self._predict(target, batch) for name, target in self.targets.items()}
        throughput = len(keys) / (time.perf_counter() - start_time)
        for logger in self.loggers:
            logger.log_metrics({f"evaluate/{self.split}/images_per_second": throughput}, batch_idx)
        self.on_progress(len(keys))
        hashes = rng.hash_images(batch.pixels)
        return PredictionChunk(keys=keys, classes=classes, image_hashes=hashes)

    def _predict(self, target: Target, batch: ImageBatch) -> list[int]:
        pixels, keys, rng_key = batch.pixels, batch.keys, (self.seed, self.split)
        logits = self.batcher.map(
            lambda rows: target.compute_logits(pixels[rows], keys[rows], *rng_key), len(keys)
        )
        return predict_classes(logits).tolist()


class PredictionWriter(BasePredictionWriter):
    """Stores each batch's predictions in `directory`, so that an interrupted evaluation resumes.

    With `split_by_size`, a batch holds only entries of one stored size.
    """

    def __init__(
        self,
        directory: str,
        split: str,
        fingerprint: EvaluationFingerprint,
        distributed: DistributedContext,
        split_by_size: bool = False,
    ) -> None:
        super().__init__(write_interval="batch")
        self.directory, self.split, self.fingerprint = directory, split, fingerprint
        self.distributed, self.split_by_size = distributed, split_by_size
        self._stored_chunks: list[_CompactChunk] = []
        self._new_chunks: list[_CompactChunk] = []

    def get_pending_batches(self, entries: Sequence[IndexEntry], batch_size: int) -> Batches:
        self._stored_chunks = self.distributed.run_on_rank_zero(self._read_reusable_chunks)
        finished = {key for chunk in self._stored_chunks for key in chunk.keys}
        pending = (entry for entry in entries if entry.key not in finished)
        groups = groupby(pending, key=lambda entry: self.split_by_size and entry.size)
        batches = (split_into_batches(list(group), batch_size).values() for _, group in groups)
        return dict(enumerate(chain.from_iterable(batches)))

    def write_on_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, prediction: PredictionChunk, *_: Any
    ) -> None:
        name = f"{self.split}-{hash_json(prediction.keys)[:16]}.json"
        stored = prediction.model_copy(update={"settings": self.fingerprint})
        stored.write(filesystem.join(self.directory, name))
        self.add_chunk(prediction)

    def add_chunk(self, chunk: PredictionChunk) -> None:
        """Keep this rank's predictions `chunk` for `gather_predictions`."""
        self._new_chunks.append(self._compact(chunk))

    def gather_predictions(self, keys: Sequence[str]) -> DatasetPredictions:
        """Return all ranks' predictions. Another job may have deleted the files by now."""
        by_rank = self.distributed.all_gather_object(self._new_chunks)
        chunks = [*self._stored_chunks, *(chunk for chunks in by_rank for chunk in chunks)]
        self._stored_chunks, self._new_chunks = [], []  # the Trainer keeps this callback alive
        rows = _find_rows(chunks, sorted(keys))
        table = np.concatenate([chunk.classes for chunk in chunks], axis=1)
        classes = {}
        for target, column in zip(self.fingerprint.targets, table, strict=True):
            values, indices = np.unique(column[rows], return_inverse=True)
            classes[target] = values.astype(object)[indices].tolist()  # one int object per class
        hashes = np.concatenate([chunk.image_hashes for chunk in chunks])[rows]
        return DatasetPredictions(classes, hash_json([value.decode() for value in hashes]))

    def _compact(self, chunk: PredictionChunk) -> _CompactChunk:
        classes = np.array([chunk.classes[name] for name in self.fingerprint.targets], np.int32)
        hashes = np.array(chunk.image_hashes, np.bytes_)
        return _CompactChunk(list(map(sys.intern, chunk.keys)), classes, hashes)

    def _read_reusable_chunks(self) -> list[_CompactChunk]:
        def read_chunk(name: str) -> _CompactChunk | None:
            try:
                chunk = PredictionChunk.read(filesystem.join(self.directory, name))
            except InputError:
                return None
            is_reusable = chunk.settings and self.fingerprint.is_reusable(chunk.settings)
            return self._compact(chunk) if is_reusable else None

        names = filesystem.list_file_sizes(self.directory)
        chunks = map_in_threads(read_chunk, [n for n in names if n.startswith(f"{self.split}-")])
        return [chunk for chunk in chunks if chunk]


def _find_rows(chunks: Sequence[_CompactChunk], keys: Sequence[str]) -> NDArray[np.intp]:
    """Return the index of each of `keys` in the concatenation of `chunks`."""
    stored_keys = chain.from_iterable(chunk.keys for chunk in chunks)
    rows = {key: row for row, key in enumerate(stored_keys)}
    return np.array([rows[key] for key in keys])


def remove_prediction_chunks(directory: str) -> None:
    """Delete the files of `PredictionWriter` in `directory`, and the directory if it is empty."""
    for name in filesystem.list_file_sizes(directory):
        path = filesystem.join(directory, name)
        is_chunk = re.fullmatch(CHUNK_NAME_PATTERN, name) or filesystem.is_temporary_name(name)
        if is_chunk or (name == FINGERPRINT_FILE and RunFingerprint.is_valid_at(path)):  # format 1
            filesystem.remove(path)
    filesystem.remove(directory)
