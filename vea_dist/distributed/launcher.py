"""Runs a job in this process, in the processes of an external launcher, or in local workers."""

__lazy_modules__ = ["torch", "tqdm", "vea_dist.distributed.context"]  # a supervisor needs none

import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from tqdm import tqdm

from vea_dist.distributed.context import DistributedContext, init_distributed
from vea_dist.distributed.environment import RankInfo, apply_fabric_environment, detect_rank_info
from vea_dist.errors import InputError
from vea_dist.options.groups import DeviceOptions
from vea_dist.progress import log_to_console
from vea_dist.runtime.memory import disable_malloc_trim

type Job = Callable[[Any, DistributedContext], Any]


def launch(job: Job, options: DeviceOptions, keep_process_group: bool = False) -> Any:
    """Call `job(options, context)` on every rank, and return this process's or rank 0's result."""
    options = apply_fabric_environment(options)
    rank_info = detect_rank_info(options.devices)
    process_count = 1 if rank_info else options.devices or _count_gpus(options) or 1
    if process_count > 1:
        return _supervise_workers(job, options, process_count)
    with init_distributed(
        rank_info or RankInfo(), options.accelerator, keep_process_group
    ) as context:
        return job(options, context)


def _count_gpus(options: DeviceOptions) -> int:
    return 0 if options.accelerator == "cpu" else torch.cuda.device_count()


def _supervise_workers(job: Job, options: DeviceOptions, world_size: int) -> Any:
    """Lightning's own launcher runs the whole program again, and exits 0 if rank 1 fails late."""
    try:
        payload = pickle.dumps((job, options))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(f"devices={world_size} needs picklable options: {error}") from error
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    spawn = multiprocessing.get_context("spawn")
    log_level = logging.getLogger("vea_dist").getEffectiveLevel()
    workers: dict[Any, tuple[int, Any]] = {}
    results = {}
    try:
        for rank in range(world_size):
            receiver, sender = spawn.Pipe(duplex=False)
            rank_info = RankInfo("vea", rank, world_size, rank, world_size)
            worker = spawn.Process(
                target=_run_worker, args=(payload, rank_info, port, log_level, sender)
            )
            worker.start()
            sender.close()
            workers[receiver] = rank, worker
        while pending := [receiver for receiver in workers if workers[receiver][0] not in results]:
            ready = wait(pending)[0]
            results[workers[ready][0]] = _receive_result(ready, *workers[ready])
        for _, worker in workers.values():
            worker.join()
        return results[0]
    finally:
        for _, worker in workers.values():
            worker.kill()
            worker.join()


def _receive_result(receiver: Any, rank: int, worker: Any) -> Any:
    try:
        result = receiver.recv()
    except EOFError:
        worker.join()
        raise OSError(
            f"Process {rank} exited with code {worker.exitcode}. Run the same command to resume."
        ) from None
    if isinstance(result, Exception):
        raise result
    return result


def _run_worker(
    payload: bytes, rank_info: RankInfo, port: int, log_level: int, sender: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it and ends the workers
    threading.Thread(target=_exit_when_parent_exits, daemon=True).start()
    disable_malloc_trim()
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    tqdm.set_lock(threading.RLock())  # the default is a semaphore, which a killed worker leaks
    job, options = pickle.loads(payload)
    try:
        with log_to_console(log_level), init_distributed(rank_info, options.accelerator) as context:
            result = job(options, context)
    except (InputError, OSError) as error:
        sender.send(error)
        sys.exit(1)
    sender.send(result)


def _exit_when_parent_exits() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
