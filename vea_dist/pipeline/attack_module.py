"""The attack as a `LightningModule`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from lightning.pytorch import LightningModule
from torch import Tensor

from vea_dist.attacks.attack import Attack, AttackResult, predict_by_mean_probability
from vea_dist.errors import InputError
from vea_dist.evaluation.success import score_images
from vea_dist.models.targets import predict_classes
from vea_dist.pipeline.datamodule import ImageBatch
from vea_dist.storage.schemas import ShardStats


class AttackedBatch(NamedTuple):
    batch: ImageBatch  # with the adversarial pixels
    stats: ShardStats
    failures: dict[int, str]  # why an image is unchanged, by its index in the batch


class AttackModule(LightningModule):
    """Runs an `Attack` in `Trainer.predict`, and sends its losses and throughput to the logger.

    A batch `(images, labels)`, with floats in [0, 1] of shape (B, 3, H, W), gives the adversarial
    images in the same shape. A batch from `ShardDataModule` gives an `AttackedBatch`.

    Args:
        attack: The attack, which runs on its own device.
        target_class: For shards: the target class of every image, instead of the stored ones.
        ignore_labels: For shards: attack the surrogates' prediction instead of the label.
        log_prefix: The start of each logged metric's name.
        on_progress: Called after each step with the fraction of images that it completed.
        score_surrogates: For shards: record each surrogate's clean accuracy and white-box ASR,
            which takes two more forward passes.
    """

    def __init__(
        self,
        attack: Attack,
        target_class: int | None = None,
        ignore_labels: bool = False,
        log_prefix: str = "attack",
        on_progress: Callable[[float], None] | None = None,
        score_surrogates: bool = True,
    ) -> None:
        super().__init__()
        if target_class is not None and not attack.settings.targeted:
            raise InputError(f"target_class={target_class} needs an Attack with targeted=True.")
        # Not a submodule: every rank has the same weights already, and DDP would broadcast them.
        self.attack, self.target_class, self.ignore_labels = attack, target_class, ignore_labels
        self.log_prefix, self.on_progress = log_prefix, on_progress
        self.score_surrogates = score_surrogates

    def predict_step(
        self, batch: ImageBatch | Sequence[Tensor], batch_idx: int = 0, dataloader_idx: int = 0
    ) -> AttackedBatch | Tensor:
        if isinstance(batch, ImageBatch):
            return self._attack_shard(batch, batch_idx)
        if not isinstance(batch, Sequence) or len(batch) != 2:
            raise InputError("AttackModule needs batches of the form (images, labels).")
        start_time = time.perf_counter()
        result = self.attack.run(batch[0], batch[1], on_progress=self.on_progress)
        self._log_stats(self._summarize(result, start_time), batch_idx)
        return result.get_images_or_raise()

    def _attack_shard(self, batch: ImageBatch, batch_idx: int) -> AttackedBatch:
        attack, start_time = self.attack, time.perf_counter()
        get_clean_logits = cache(lambda: attack.compute_logits(batch.pixels / 255))
        labels = batch.labels
        if self.ignore_labels or not labels:
            labels = predict_by_mean_probability(get_clean_logits()).tolist()
        samples = []
        for sample, label in zip(batch.samples, batch.labels or labels, strict=True):
            meta = {key: value for key, value in sample.meta.items() if key != "unchanged"}
            meta |= {} if self.target_class is None else {"target": self.target_class}
            samples.append(replace(sample, label=label, meta=meta))
        targets = (
            [sample.meta["target"] for sample in samples] if attack.settings.targeted else None
        )
        result = attack.run_on_bytes(
            batch.pixels, targets or labels, batch.keys, on_progress=self.on_progress
        )
        for index in result.failures:
            samples[index].meta["unchanged"] = True

        stats = self._summarize(result, start_time)
        if self.score_surrogates:
            is_unchanged = np.array([sample.unchanged for sample in samples])
            adversarial_logits = attack.compute_logits(result.images / 255)
            for logits in zip(get_clean_logits(), adversarial_logits, strict=True):
                before, after = (predict_classes(side).cpu().numpy() for side in logits)
                successes = score_images(labels, before, after, targets, is_unchanged)
                stats.correct.append(int((before == labels).sum()))
                stats.attempts.append(int(successes.count()))
                stats.successes.append(int(successes.filled(False).sum()))
        self._log_stats(stats, batch_idx)
        adversarial = ImageBatch(batch.index, samples, result.images.cpu())
        return AttackedBatch(adversarial, stats, result.failures)

    def _summarize(self, result: AttackResult, start_time: float) -> ShardStats:
        indices = range(len(self.attack.surrogates))
        pass_counts = [result.stats.get_pass_counts(index) for index in indices]
        return ShardStats(
            images=result.stats.image_count,
            seconds=time.perf_counter() - start_time,
            forwards=[forwards for forwards, _ in pass_counts],
            backwards=[backwards for _, backwards in pass_counts],
            unconverged=result.stats.unconverged_count,
            losses=[result.stats.get_loss_curve(index) for index in indices],
        )

    def _log_stats(self, stats: ShardStats, batch_idx: int) -> None:
        throughput = {f"{self.log_prefix}/images_per_second": stats.images / stats.seconds}
        for logger in self.loggers:
            logger.log_metrics(throughput, batch_idx)
            for surrogate, curve in zip(self.attack.surrogates, stats.losses, strict=True):
                for step, loss in enumerate(curve, start=batch_idx * len(curve)):
                    logger.log_metrics({f"{self.log_prefix}/loss/{surrogate.name}": loss}, step)
