"""Joining a job whose other ranks never start."""

import os

import pytest
from support.s3 import find_free_ports

from vea_dist.distributed import rendezvous
from vea_dist.distributed.environment import RankInfo


@pytest.mark.parametrize(
    ("rank", "expected"),
    [(0, "rank(s) 1, 2 of 3 to join 127.0.0.1:"), (1, "rank 0 at 127.0.0.1:")],
)
def test_a_missing_rank_is_logged_and_times_out(rank, expected, monkeypatch, caplog):
    (port,) = find_free_ports(1)
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    monkeypatch.setattr(os, "environ", os.environ | master)
    monkeypatch.setattr(rendezvous, "JOIN_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(rendezvous, "LOG_INTERVAL_SECONDS", 0.1)
    with pytest.raises(TimeoutError) as error:
        rendezvous.join_process_group(RankInfo("torchrun", rank, 3, rank, 3))
    assert f"Rank {rank} timed out after 1 s waiting for {expected}" in str(error.value)
    assert f"Rank {rank} is waiting for {expected}" in caplog.text
