"""Builds the `Trainer` of one prediction job."""

import logging
import os
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities import disable_possible_user_warnings

from vea_dist.distributed.context import DistributedContext
from vea_dist.distributed.environment import RankInfo


def run_predict_job(
    module: LightningModule,
    data: LightningDataModule | Iterator[Any],
    callbacks: Sequence[Callback],
    context: DistributedContext,
    logger: Logger | None = None,
) -> None:
    """Run `Trainer.predict` on this rank's batches, and wait for the other ranks."""
    # The root is empty: under SLURM, Lightning loads any hpc_ckpt_*.ckpt that it finds there.
    with tempfile.TemporaryDirectory() as root, _silence_lightning(), _propagate_interrupt():
        trainer = Trainer(
            accelerator=context.device.type,
            strategy=_create_strategy(context),
            devices=1,  # the strategy lists them; a count fails where a task sees only its own GPU
            num_nodes=context.rank_info.node_count,
            plugins=[_ExternalLaunchEnvironment(context.rank_info)],
            callbacks=[*callbacks, _ShutdownCallback(context)],
            default_root_dir=root,
            inference_mode=False,  # the attack needs gradients
            use_distributed_sampler=False,  # it pads, so that images would count twice
            logger=logger or False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.predict(module, data, return_predictions=False)


@contextmanager
def _propagate_interrupt() -> Iterator[None]:
    """Lightning turns `KeyboardInterrupt` into exit code 1, and then ignores SIGINT."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


@contextmanager
def _silence_lightning() -> Iterator[None]:
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        disable_possible_user_warnings()
        warnings.filterwarnings("ignore", module="lightning")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def _create_strategy(context: DistributedContext) -> Strategy:
    if context.rank_info.world_size == 1:
        return SingleDeviceStrategy(context.device)
    # It only carries the ranks: the modules have no parameters, so nothing is synchronised.
    devices = [context.device] * context.rank_info.local_world_size
    return DDPStrategy(parallel_devices=devices, process_group_backend="gloo")


class _ExternalLaunchEnvironment(LightningEnvironment):
    """Gives Lightning this process's rank, so that it neither detects one nor starts processes."""

    def __init__(self, rank_info: RankInfo) -> None:
        super().__init__()
        self.rank_info = rank_info

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self.rank_info.local_rank

    def node_rank(self) -> int:
        return self.rank_info.rank // self.rank_info.local_world_size

    def teardown(self) -> None:
        """Keep the process group, which outlives this job."""


class _ShutdownCallback(Callback):
    def __init__(self, context: DistributedContext) -> None:
        self.context = context

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning's SIGTERM handler sets a flag that `predict` never reads. Every write is
        # atomic, so exiting at once loses only the current batch.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if trainer.received_sigterm:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_predict_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.context.barrier()  # before Lightning's own barriers, which may time out
