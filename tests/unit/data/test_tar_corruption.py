"""Truncated and corrupt shards never lose a sample silently."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import create_timm_members, write_tar

from vea_dist import InputError
from vea_dist.data.dataset import ShardDataset
from vea_dist.storage import filesystem


def test_a_tar_truncated_at_any_offset_is_rejected(tmp_path):
    content = write_tar(tmp_path / "a.tar", create_timm_members(0, 3)).read_bytes()
    # The end includes the two end-of-archive blocks.
    end = len(content.rstrip(b"\0")) // 512 * 512 + 3 * 512
    for length in range(0, end, 128):
        filesystem.write_atomic("memory://cut.tar", content[:length])
        with pytest.raises(InputError, match=r"cut\.tar"):
            ShardDataset.open("memory://cut.tar")


@given(st.integers(0, 6000), st.binary(min_size=1, max_size=8))
def test_a_corrupt_tar_is_rejected_or_has_all_its_samples(tmp_path_factory, offset, garbage):
    content = write_tar(
        tmp_path_factory.mktemp("tar") / "a.tar", create_timm_members(0, 2)
    ).read_bytes()
    filesystem.write_atomic(
        "memory://damaged.tar", content[:offset] + garbage + content[offset + len(garbage) :]
    )
    try:
        assert [entry.key for entry in ShardDataset.open("memory://damaged.tar").entries] == [
            "n0_0",
            "n0_1",
        ]
    except InputError as error:
        assert "damaged.tar" in str(error)  # noqa: PT017
