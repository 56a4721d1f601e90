"""Writes an attack's batches as shards, and then their manifest."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from vea_dist.concurrency import map_in_threads
from vea_dist.data import images
from vea_dist.data.paired_dataset import get_relative_location
from vea_dist.data.shard_directory import ShardDirectory
from vea_dist.data.shard_index import IndexEntry
from vea_dist.distributed.context import DistributedContext
from vea_dist.errors import InputError, format_truncated_list
from vea_dist.image_size import format_size, get_height_width
from vea_dist.pipeline.attack_module import AttackedBatch, AttackModule
from vea_dist.pipeline.attack_record import create_attack_record
from vea_dist.pipeline.attack_setup import (
    create_attack_fingerprint,
    describe_inputs,
    list_ignored_settings,
)
from vea_dist.pipeline.datamodule import Batches, ShardDataModule
from vea_dist.pipeline.run_context import RunContext
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint import read_directory_fingerprint
from vea_dist.storage.schemas import (
    MANIFEST_FILE,
    NOT_REPEATABLE,
    TIMING_FILE,
    Manifest,
    Timing,
    TunedParameters,
    get_versions,
)

logger = logging.getLogger(__name__)


class ShardWriter(BasePredictionWriter):
    """Stores what an `AttackModule` computes from a `ShardDataModule`, one shard per batch.

    Shards are encoded while the device works on the next batch. A run that is interrupted resumes,
    and one with other settings is rejected.

    Args:
        out: The output directory, as a path or an fsspec URL.
        parameters: The parameters file that the attack's `params` came from, for the manifest.
        tuning_seconds: How long that tuning took.
        context: The process group and caches; by default those of the Trainer.
        allow_failures: Whether to store any number of images that the attack could not change.

    Attributes:
        manifest: The manifest of `out`, once prediction has ended.
    """

    manifest: Manifest

    def __init__(
        self,
        out: str | os.PathLike[str],
        parameters: TunedParameters | None = None,
        tuning_seconds: float | None = None,
        context: RunContext | None = None,
        allow_failures: bool = False,
    ) -> None:
        super().__init__(write_interval="batch")
        self.out, self.parameters, self.tuning_seconds = os.fspath(out), parameters, tuning_seconds
        self._given_context, self._allow_failures = context, allow_failures

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        module, datamodule = pl_module, trainer.datamodule  # type: ignore[attr-defined]
        if not (isinstance(module, AttackModule) and isinstance(datamodule, ShardDataModule)):
            raise InputError("ShardWriter needs an AttackModule and a ShardDataModule.")
        attack, self._dataset, entries = module.attack, datamodule.dataset, datamodule.entries
        self._context = self._given_context or RunContext.from_attack(
            attack, DistributedContext.from_trainer(trainer)
        )
        stored = self._context.distributed.run_on_rank_zero(
            lambda: None if self._dataset.manifest else read_directory_fingerprint(self.out)
        )
        data_fields = self._dataset.compute_fingerprint(entries, stored)
        self._class_count = attack.get_class_count(*get_height_width(data_fields["size"]))
        inputs = describe_inputs(attack, data_fields, module.ignore_labels, self._context)
        inputs |= attack.describe_method() | {"subset": datamodule.subset}
        if attack.settings.targeted:
            _validate_target_classes(entries, module.target_class, self._class_count)
        self._fingerprint = create_attack_fingerprint(
            attack.settings, attack.params, inputs, module.target_class, len(entries)
        )

        def open_directory() -> ShardDirectory:
            is_finished = filesystem.exists(filesystem.join(self.out, MANIFEST_FILE))
            ignored = attack.settings.unused_options | list_ignored_settings(attack, is_finished)
            arguments = self._fingerprint, len(entries), datamodule.batch_size
            return ShardDirectory(self.out, *arguments, ignored)

        self._directory = self._context.distributed.run_on_rank_zero(open_directory)
        self._modified_layers = {s.name: sorted(s.modified_layers) for s in attack.surrogates}
        self._is_repeatable = attack.policy.deterministic
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self._failures: list[str] = []

    def get_pending_batches(self, entries: Sequence[IndexEntry], batch_size: int) -> Batches:
        """Return the missing shards' entries. A resumed run keeps its stored shard size."""
        directory, distributed = self._directory, self._context.distributed
        distributed.run_on_rank_zero(directory.remove_damaged_shards)
        pending = distributed.run_on_rank_zero(directory.list_pending_shards)
        if finished := (total := len(directory.shard_indices)) - len(pending):
            logger.info("%d of %d shards in %s are finished already.", finished, total, self.out)
        return {index: entries[directory.get_sample_range(index)] for index in pending}

    def write_on_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, prediction: AttackedBatch, *_: Any
    ) -> None:
        for index, cause in prediction.failures.items():
            self._failures.append(f"the {cause} for {prediction.batch.samples[index].name}")
        if not self._allow_failures:
            validate_failure_count(self._failures, self._directory.image_count)
        self._wait_for_write()
        self._pending_write = self._executor.submit(self._write_shard, prediction)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._context.distributed.run_on_all_ranks(self._wait_for_write)
        self._executor.shutdown()
        self.manifest = self._context.distributed.run_on_rank_zero(self._write_manifest)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, _: BaseException) -> None:
        if hasattr(self, "_executor"):
            self._executor.shutdown()  # it waits for the previous shard, which is finished work

    def _wait_for_write(self) -> None:
        if self._pending_write is not None:
            self._pending_write.result()

    def _write_shard(self, prediction: AttackedBatch) -> None:
        batch = prediction.batch
        pngs = map_in_threads(images.encode_png, batch.pixels.permute(0, 2, 3, 1).numpy())
        samples = [replace(s, image=png) for s, png in zip(batch.samples, pngs, strict=True)]
        self._directory.write_shard(batch.index, samples, prediction.stats)

    def _write_manifest(self) -> Manifest:
        directory, dataset, fingerprint = self._directory, self._dataset, self._fingerprint
        if manifest := Manifest.read_if_exists(directory.manifest_path):
            return manifest
        completions = directory.read_completion_records()
        record = create_attack_record(
            fingerprint, completions, self.parameters, dataset.location, self._context.models
        )
        if not self._allow_failures:
            validate_failure_count(record.unchanged, directory.image_count)
        record.modified_layers = self._modified_layers
        if not self._is_repeatable:
            record.qualifiers.append(NOT_REPEATABLE)
        record.clean_relative = get_relative_location(dataset.location, self.out)
        if timed := [done.work for done in completions if done.work and done.work.images]:
            is_cuda = self._context.distributed.device.type == "cuda"
            Timing(
                seconds_per_image=sum(s.seconds for s in timed) / sum(s.images for s in timed),
                tuning_seconds=self.tuning_seconds,
                device=torch.cuda.get_device_name() if is_cuda else "cpu",
            ).write(filesystem.join(self.out, TIMING_FILE))
        data_class_count = dataset.manifest.classes if dataset.manifest else None
        manifest = Manifest(
            count=directory.image_count,
            labels="model-labelled" if dataset.is_model_labelled else "given",
            classes=data_class_count if fingerprint.ignore_labels else self._class_count,
            settings=fingerprint,
            attack=record,
            versions=get_versions(),
            shard_size=directory.shard_size,
            shards=[completion.shard for completion in completions],
        )
        directory.write_manifest(manifest)
        size = format_size(fingerprint.size)
        logger.info("%s holds %d adversarial images of %s.", self.out, directory.image_count, size)
        if record.unchanged:
            names = format_truncated_list(record.unchanged)
            logger.warning("Stored unchanged, for lack of a usable gradient: %s.", names)
        return manifest


def _validate_target_classes(
    entries: Sequence[IndexEntry], target_class: int | None, class_count: int
) -> None:
    targets = [entry.target if target_class is None else target_class for entry in entries]
    for entry, target in zip(entries, targets, strict=True):
        if target is None:
            raise InputError(
                f"{entry.name} has no target class. Prepare it from a CSV with a target column, "
                f"or set target_class."
            )
        if not 0 <= target < class_count:
            raise InputError(f"Target class {target} is out of range 0 to {class_count - 1}.")
    if targets == [entry.label for entry in entries]:
        raise InputError("Every image's label is its target class already.")


def validate_failure_count(failures: Sequence[str], image_count: int) -> None:
    """Raise `InputError` if the attack left too many of `image_count` images unchanged."""
    if len(failures) > images.count_tolerated_failures(image_count):
        raise InputError(
            f"The attack failed on {len(failures)} images, which is over "
            f"{images.MAX_FAILED_FRACTION:.0%} of {image_count}: "
            f"{format_truncated_list(failures)}. Check the surrogates and their parameters."
        )
