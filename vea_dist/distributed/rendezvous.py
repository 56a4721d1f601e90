"""Joins the ranks in a gloo process group, on the network interface that connects them."""

import logging
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from ipaddress import ip_address

import psutil
import torch.distributed as dist
from lightning.fabric.plugins.environments import SLURMEnvironment

from vea_dist.distributed.environment import RankInfo
from vea_dist.errors import InputError, format_truncated_list

JOIN_TIMEOUT_SECONDS = 180
LOG_INTERVAL_SECONDS = 15

logger = logging.getLogger(__name__)


def join_process_group(rank_info: RankInfo) -> None:
    """Initialise the default process group, with a timeout of `JOIN_TIMEOUT_SECONDS`.

    Raises:
        OSError: If a rank does not join in time, or cannot be reached.
    """
    if rank_info.launcher == "srun":
        _set_slurm_master_address()
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise InputError("RANK is set, but MASTER_ADDR or MASTER_PORT is not.")
    rank, timeout = rank_info.rank, timedelta(seconds=JOIN_TIMEOUT_SECONDS)
    try:
        if rank > 0:
            _connect_to_master(rank)  # torch would wait for it in silence
        # With the real world size, rank 0 would block here, unable to name the missing ranks.
        store, *_ = next(dist.rendezvous("env://", rank, world_size=1, timeout=timeout))
        # torchrun's store outlives a restart of its workers.
        store = dist.PrefixStore(f"vea/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        set_gloo_interface(store, rank_info)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=rank_info.world_size, timeout=timeout
        )
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise OSError(
            f"Rank {rank} could not join the job at {_format_master()}: {cause}"
        ) from error


def set_gloo_interface(store: dist.Store, rank_info: RankInfo) -> None:
    """Wait for all ranks, and default GLOO_SOCKET_IFNAME to the interface that reaches them.

    gloo's own default is the address of the host name, which is loopback on Debian and Ubuntu.
    """
    address = _connect_to_master(rank_info.rank)
    keys = [f"address/{rank}" for rank in range(rank_info.world_size)]
    store.set(keys[rank_info.rank], address)

    def describe_missing_ranks() -> str:
        if store.check(keys):
            return ""
        missing = [rank for rank, key in enumerate(keys) if not store.check([key])]
        return f"rank(s) {format_truncated_list(missing)} of {len(keys)} to join {_format_master()}"

    _wait_for(describe_missing_ranks, rank_info.rank)
    if ip_address(address).is_loopback:  # this is the master's host, so route to another host
        addresses = (value.decode() for value in store.multi_get(keys))
        if remote := next((peer for peer in addresses if not ip_address(peer).is_loopback), None):
            address = _get_source_address(remote)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _connect_to_master(rank: int) -> str:
    """Wait until the master's store accepts a connection, and return its local address."""
    master, local_address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), ""

    def try_connection() -> str:
        nonlocal local_address
        try:
            with socket.create_connection(master, timeout=5) as connection:
                local_address = connection.getsockname()[0]
        except OSError as error:
            return f"rank 0 at {_format_master()} ({error})"
        return ""

    _wait_for(try_connection, rank)
    return local_address


def _wait_for(describe_pending: Callable[[], str], rank: int) -> None:
    """Poll `describe_pending` until it returns an empty string, and log what it returns."""
    start_time = last_log_time = time.monotonic()
    while pending := describe_pending():
        now = time.monotonic()
        if now - start_time > JOIN_TIMEOUT_SECONDS:
            raise TimeoutError(
                f"Rank {rank} timed out after {JOIN_TIMEOUT_SECONDS} s waiting for {pending}. "
                "Check that every rank starts, and that each node can reach that address."
            )
        if now - last_log_time > LOG_INTERVAL_SECONDS:
            logger.warning("Rank %d is waiting for %s.", rank, pending)
            last_log_time = now
        time.sleep(min(1, 0.02 + (now - start_time) / 10))


def _get_source_address(remote: str) -> str:
    family = socket.AF_INET6 if ip_address(remote).version == 6 else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((remote, 1))  # selects a route, and sends nothing
        return probe.getsockname()[0]


def _format_master() -> str:
    return f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"


def _set_slurm_master_address() -> None:
    address = "127.0.0.1"
    if os.environ.get("SLURM_STEP_NUM_NODES") != "1":
        address = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
    step_id = int(os.environ["SLURM_JOB_ID"]) * 16 + int(os.environ.get("SLURM_STEP_ID", 0))
    os.environ.setdefault("MASTER_ADDR", address)
    os.environ.setdefault("MASTER_PORT", str(20000 + step_id % 10000))
