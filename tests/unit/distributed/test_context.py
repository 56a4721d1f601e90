"""The partitioning of work over ranks, and what a collective sends."""

import math
from unittest.mock import Mock

import pytest
import torch.distributed as dist

from vea_dist.distributed.context import DistributedContext
from vea_dist.distributed.environment import RankInfo


def test_rank_zeros_result_is_broadcast_and_not_gathered(monkeypatch):
    monkeypatch.setattr(dist, "all_gather_object", Mock())
    monkeypatch.setattr(dist, "broadcast_object_list", Mock())
    context = DistributedContext(RankInfo("vea", 0, 2, 0, 2), group=object())
    assert context.run_on_rank_zero(lambda: "result") == "result"
    assert dist.broadcast_object_list.call_args.args[0] == ["result"]
    assert "result" not in str(dist.all_gather_object.call_args_list)


@pytest.mark.parametrize(("item_count", "world_size"), [(0, 2), (1, 3), (7, 3), (8, 4)])
def test_partitions_are_balanced_and_contain_each_item_once(item_count, world_size):
    items = list(range(item_count))
    ranks = [RankInfo("vea", rank, world_size, rank, world_size) for rank in range(world_size)]
    partitions = [DistributedContext(rank).partition_for_rank(items) for rank in ranks]
    assert [item for partition in partitions for item in partition] == items
    assert max(map(len, partitions)) == len(partitions[0]) == math.ceil(item_count / world_size)
