"""Two ranks with short timeouts: a slow rank is not an error, and a dead one is."""

import os
import subprocess
import sys

from support.s3 import find_free_ports

SCRIPT = """
import ctypes, os, time
import torch.distributed as dist
from vea_dist.distributed import heartbeat, rendezvous
from vea_dist.distributed.context import init_distributed
from vea_dist.distributed.environment import RankInfo

rendezvous.JOIN_TIMEOUT_SECONDS = heartbeat.HEARTBEAT_TIMEOUT_SECONDS = 2
heartbeat.KEEPALIVE_INTERVAL_SECONDS, heartbeat.EXIT_GRACE_SECONDS = 1, 0.3
rank = int(os.fork() == 0)
rank_info = RankInfo("torchrun", rank, 2, rank, 2)

def hold_gil():
    ctypes.PyDLL(None).sleep(3)
    return "result"

with init_distributed(rank_info, "cpu", keep_process_group=True) as context:
    assert context.run_on_rank_zero(hold_gil) == "result"
    time.sleep(2.5 * rank)
    dist.barrier()  # as Lightning calls it
    time.sleep(rank)  # rank 0 finishes first
with init_distributed(rank_info, "cpu"):
    os.write(1, b"second job;")
    if rank == 1:
        os._exit(9)
    time.sleep(60)
"""


def test_only_a_dead_rank_ends_the_job():
    (port,) = find_free_ports(1)
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True, timeout=180
    )
    assert (process.returncode, process.stdout) == (1, "second job;" * 2), process.stderr
    assert "Rank 1 exited before the job finished" in process.stderr
