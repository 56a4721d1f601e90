"""The paper's Algorithm 1 as a Lightning job for one surrogate: each step is one trial."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch import Tensor

from vea_dist.attacks.attack import Attack
from vea_dist.data.dataset import ShardDataset
from vea_dist.data.sampling import sample_keys
from vea_dist.distributed.context import DistributedContext
from vea_dist.options.commands import TuneOptions
from vea_dist.pipeline.datamodule import read_batches, split_into_batches
from vea_dist.storage.fingerprint_schemas import TuningFingerprint
from vea_dist.storage.schemas import ParameterValues, Trial, TuningJournal
from vea_dist.tuning.journal import JournalDirectory, TrialId
from vea_dist.tuning.objective import TransferSuccessMetric, compute_transfer_margins
from vea_dist.tuning.optimizer import BayesianOptimizer


def sample_trial_keys(dataset: ShardDataset, options: TuneOptions) -> list[list[str]]:
    """Return the sorted keys of each trial's images."""
    pool = [entry.key for entry in dataset.sample_entries(*options.pool_sampling)]
    return [
        sorted(sample_keys(pool, options.sample_size, f"{options.seed}/{trial_number}"))
        for trial_number in range(options.n_calls)
    ]


class TuningDataset:
    """This rank's partition of each trial's sample, decoded and labelled once.

    Attributes:
        trial_keys: The keys of this rank's images, for each trial. Every surrogate and strategy
            uses the same samples.
    """

    def __init__(
        self,
        dataset: ShardDataset,
        attack: Attack,
        options: TuneOptions,
        distributed: DistributedContext,
    ) -> None:
        self.trial_keys = [
            list(distributed.partition_for_rank(keys))
            for keys in sample_trial_keys(dataset, options)
        ]
        entries = dataset.select_entries(key for keys in self.trial_keys for key in keys)
        self.images: dict[str, tuple[Tensor, int]] = {}
        for batch in read_batches(dataset, split_into_batches(entries, 1)):
            labels = [] if options.ignore_labels else batch.labels
            (label,) = labels or attack.predict(batch.pixels / 255).tolist()
            self.images[batch.keys[0]] = batch.pixels[0], label

    def get_batch(self, trial_number: int) -> tuple[Tensor, Tensor]:
        """Return a trial's uint8 images, shape (B, 3, H, W), and its labels, shape (B,)."""
        samples = (self.images[key] for key in self.trial_keys[trial_number])
        pixels, labels = zip(*samples, strict=True)
        return torch.stack(pixels), torch.tensor(labels)


class FinishedTrial(NamedTuple):
    strategy: str
    trial: Trial
    device_seconds: float


class TuningModule(LightningModule):
    """Rank 0 proposes parameters, each rank scores them on its images, and the metric reduces."""

    def __init__(
        self,
        attack: Attack,
        surrogate_index: int,
        dataset: TuningDataset,
        journal: TuningJournal,
        distributed: DistributedContext,
        log_prefix: str,
        on_progress: Callable[[float], None],
    ) -> None:
        super().__init__()
        self.attack, self.surrogate_index, self.dataset = attack, surrogate_index, dataset
        self.past_trials, self.distributed = journal.calls, distributed
        self.log_prefix, self.on_progress = log_prefix, on_progress
        self.searches: dict[str, BayesianOptimizer] = {}  # by strategy, on rank 0
        self.metric = TransferSuccessMetric()

    def predict_step(self, trial_id: TrialId) -> FinishedTrial:
        start_time, strategy = time.perf_counter(), trial_id.strategy
        values = self.distributed.run_on_rank_zero(lambda: self._get_optimizer(strategy).ask())
        self.metric.cpu().reset()  # collectives carry only CPU tensors
        self.metric.update(self._compute_margins(trial_id, values).cpu())
        self.distributed.barrier()  # the metric's own collective would time out on a slow rank
        success, score = self.metric.compute().tolist()
        trial = Trial(values=values, success=success, score=score)
        if self.distributed.is_rank_zero:
            self.searches[strategy].tell(trial)
        seconds = time.perf_counter() - start_time
        throughput = len(self.dataset.trial_keys[trial_id.number]) / seconds
        metrics = values | {"success": success, "score": score, "images_per_second": throughput}
        named = {f"{self.log_prefix}/{strategy}/{name}": value for name, value in metrics.items()}
        for logger in self.loggers:
            logger.log_metrics(named, trial_id.number)
        return FinishedTrial(strategy, trial, seconds * self.distributed.rank_info.world_size)

    def _compute_margins(self, trial_id: TrialId, values: ParameterValues) -> Tensor:
        if not (keys := self.dataset.trial_keys[trial_id.number]):
            return torch.empty(0, device=self.device)
        pixels, labels = (
            tensor.to(self.device) for tensor in self.dataset.get_batch(trial_id.number)
        )
        augmented = self.attack, self.surrogate_index, trial_id.strategy, values
        return compute_transfer_margins(*augmented, pixels, labels, keys, self.on_progress)

    def _get_optimizer(self, strategy: str) -> BayesianOptimizer:
        if strategy not in self.searches:
            trial_count, past_trials = (
                len(self.dataset.trial_keys),
                self.past_trials.get(strategy, []),
            )
            self.searches[strategy] = BayesianOptimizer(
                strategy, trial_count, past_trials, self.attack.settings.seed, self.surrogate_index
            )
        return self.searches[strategy]


class JournalWriter(BasePredictionWriter):
    """Appends each finished trial to a surrogate's journal."""

    def __init__(
        self, directory: JournalDirectory, fingerprint: TuningFingerprint, journal: TuningJournal
    ) -> None:
        super().__init__(write_interval="batch")
        self.directory, self.fingerprint = directory, fingerprint
        self.journal = journal.model_copy(deep=True)

    def write_on_batch_end(
        self, trainer: Trainer, pl_module: Any, prediction: FinishedTrial, *_: Any
    ) -> None:
        self.journal.calls.setdefault(prediction.strategy, []).append(prediction.trial)
        self.journal.seconds += prediction.device_seconds
        pl_module.distributed.run_on_rank_zero(
            lambda: self.directory.write(pl_module.surrogate_index, self.journal, self.fingerprint)
        )
