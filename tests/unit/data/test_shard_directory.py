"""Resuming and removing a shard directory."""

import pytest
from support.data import create_image, encode_image, get_file_versions

from vea_dist.data.shard_directory import ShardDirectory, remove_shard_directory
from vea_dist.data.tar_format import EncodedSample
from vea_dist.storage.fingerprint_schemas import PrepareFingerprint


def open_directory(path):
    return ShardDirectory(str(path), PrepareFingerprint(size=32), 4, 1)


@pytest.fixture
def output_directory(tmp_path):
    output = open_directory(tmp_path / "out")
    for index in range(3):
        output.write_shard(index, [EncodedSample(f"k{index}", encode_image(create_image(1)), 1)])
    return tmp_path / "out"


def test_only_remove_damaged_shards_changes_files(output_directory):
    damaged, record = (
        output_directory / "shard-000001.tar",
        output_directory / "progress/000002.json",
    )
    damaged.write_bytes(damaged.read_bytes()[:700])
    expected_record = record.read_bytes()
    record.unlink()
    versions = get_file_versions(output_directory, "**/*")
    output = open_directory(output_directory)
    assert output.list_pending_shards() == [1, 3]
    with pytest.raises(OSError, match="incomplete"):
        output.read_completion_records()
    assert get_file_versions(output_directory, "**/*") == versions
    output.remove_damaged_shards()
    assert not damaged.exists()
    assert record.read_bytes() == expected_record
    assert output.list_pending_shards() == [1, 3]


def test_removal_deletes_the_emptied_directory(output_directory):
    remove_shard_directory(str(output_directory))
    assert not output_directory.exists()
