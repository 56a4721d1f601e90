"""The process group of one job, its collectives, and this rank's device."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from vea_dist.distributed.device import select_device
from vea_dist.distributed.environment import RankInfo
from vea_dist.distributed.heartbeat import monitor_ranks
from vea_dist.distributed.rendezvous import join_process_group, set_gloo_interface
from vea_dist.errors import InputError

COLLECTIVE_TIMEOUT = timedelta(days=30)  # for a slow rank; the heartbeat detects a dead one


@dataclass
class DistributedContext:
    rank_info: RankInfo = field(default_factory=RankInfo)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    group: Any = None  # gloo on every device, for Python objects and barriers

    @classmethod
    def from_trainer(cls, trainer: Trainer) -> Self:
        """Return the context of a `Trainer` whose process group is initialised."""
        ranks = trainer.global_rank, trainer.world_size, trainer.local_rank, trainer.num_devices
        rank_info, group = RankInfo("Trainer", *ranks), None
        if trainer.world_size > 1:
            if "MASTER_ADDR" in os.environ:
                set_gloo_interface(_get_default_group().get_group_store(), rank_info)
            group = _create_gloo_group()
        return cls(rank_info, trainer.strategy.root_device, group)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank_info.rank == 0

    def partition_for_rank[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        return partition(items, self.rank_info.rank, self.rank_info.world_size)

    def all_gather_object[Item](self, value: Item) -> list[Item]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.rank_info.world_size
        if self.group is not None:
            with _translate_collective_error():
                dist.all_gather_object(values, value, self.group)
        return values

    def broadcast_object[Item](self, value: Item) -> Item:
        """Return rank 0's `value` on every rank."""
        values = [value]
        if self.group is not None:
            with _translate_collective_error():
                dist.broadcast_object_list(values, 0, self.group)
        return values[0]

    def barrier(self) -> None:
        """Wait for all ranks, without the short timeout of a caller's own process group."""
        self.all_gather_object(None)

    def run_on_all_ranks[Result](self, function: Callable[[], Result]) -> list[Result]:
        """Return every rank's result. An `InputError` or `OSError` is raised on every rank."""
        outcomes = self.all_gather_object(_capture_outcome(function))
        return [_unwrap_outcome(outcome) for outcome in outcomes]

    def run_on_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0. Return its result on every rank, once all have arrived."""
        outcome = _capture_outcome(function) if self.is_rank_zero else None
        self.barrier()
        return _unwrap_outcome(self.broadcast_object(outcome))


def _capture_outcome(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except (InputError, OSError) as error:
        return error


def _unwrap_outcome(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@contextmanager
def _translate_collective_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise OSError("Another process exited. Run the same command to resume.") from error


def partition[Item](items: Sequence[Item], rank: int, world_size: int) -> Sequence[Item]:
    """Return a rank's items. They are contiguous, so that a rank reads few input shards."""
    return items[-(-len(items) * rank // world_size) : -(-len(items) * (rank + 1) // world_size)]


@contextmanager
def init_distributed(
    rank_info: RankInfo, accelerator: str, keep_process_group: bool = False
) -> Iterator[DistributedContext]:
    """Join the job's process group. Only rank 0 logs below the level ERROR.

    Args:
        rank_info: This process's rank.
        accelerator: "auto", "cpu" or "cuda".
        keep_process_group: Leave the default group initialised, for the caller's next job.
    """
    device = select_device(rank_info, accelerator)
    if rank_info.world_size == 1:
        yield DistributedContext(rank_info, device)
        return
    if is_new_group := not dist.is_initialized():
        _set_thread_count(rank_info)
        join_process_group(rank_info)
    if rank_info.rank > 0:
        logging.getLogger("vea_dist").setLevel(logging.ERROR)
    group = _get_default_group() if is_new_group else _create_gloo_group()
    context = DistributedContext(rank_info, device, group)
    with ExitStack() as stack:
        # The workers of `--devices N` have a supervisor instead.
        if rank_info.launcher != "vea" and (master_address := os.environ.get("MASTER_ADDR")):
            stack.enter_context(monitor_ranks(rank_info, master_address, context.broadcast_object))
        group.set_timeout(COLLECTIVE_TIMEOUT)
        yield context
    if not keep_process_group:
        dist.destroy_process_group()  # not after an error, when it could wait for a dead rank


def _set_thread_count(rank_info: RankInfo) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        cpu_count = os.process_cpu_count() or 1
        thread_count = cpu_count // rank_info.local_world_size
        if rank_info.launcher == "srun":
            thread_count = int(os.environ.get("SLURM_CPUS_PER_TASK", thread_count))
        torch.set_num_threads(max(1, min(thread_count, cpu_count)))


def _get_default_group() -> Any:
    return dist.group.WORLD


def _create_gloo_group() -> Any:
    return dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
