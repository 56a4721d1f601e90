"""Batch size estimation and out-of-memory retries."""

import pytest
import torch
from support.data import create_batch
from support.models import build_vit
from torch import nn

from vea_dist import Attack
from vea_dist.runtime import batching, memory


class OutOfMemoryModel(nn.Module):
    def __init__(self, max_batch_size):
        super().__init__()
        self.inner, self.max_batch_size = build_vit(), max_batch_size

    def forward(self, images):
        if len(images) > self.max_batch_size:
            torch.empty(2**50)  # a real failure of the allocator
        return self.inner(images)


def test_running_out_of_memory_halves_the_batch_and_keeps_the_result():
    settings = {"steps": 2, "loop": 1, "base": "di", "batch_size": 8, "precision": 64}
    actual, expected = (
        Attack(OutOfMemoryModel(size), **settings).run(*create_batch(7)) for size in (2, 8)
    )
    assert torch.equal(actual.images, expected.images)
    assert actual.stats.get_pass_counts(0) == expected.stats.get_pass_counts(0)


def test_the_batch_size_follows_free_memory(monkeypatch):
    surrogates, sizes = Attack([build_vit(0), build_vit(1)], precision=32).surrogates, []
    for free in (1, 1 << 20, 1 << 40):
        monkeypatch.setattr(batching, "get_free_bytes", lambda *_, free=free: free)
        sizes.append(batching.estimate_batch_size(surrogates, create_batch(1)[0]))
    assert sizes[0] == 1 < sizes[1] < sizes[2] == 8


@pytest.mark.parametrize(
    ("membership", "directory", "limit", "stat"),
    [
        ("0::/job/step", "job", "memory.max", "anon 400\nfile 500"),
        ("5:cpu:/\n4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss 400"),
    ],
)
def test_processes_share_the_free_memory_of_their_cgroup(
    membership, directory, limit, stat, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    memory.CGROUP_MEMBERSHIP_FILE.write_text(membership)
    for group, allowed in ((tmp_path / directory, "1000"), (tmp_path / directory / "step", "max")):
        group.mkdir(parents=True)
        (group / limit).write_text(allowed)
        (group / "memory.stat").write_text(stat)
    assert memory.get_free_bytes(torch.device("cpu"), 3) == 200
