"""The index reads headers alone, agrees with tarfile, and never outlives a change."""

import io
import os
import tarfile

import pytest
from support.data import create_timm_members, write_tar

from vea_dist import InputError
from vea_dist.data import shard_indexer, tar_format
from vea_dist.data.dataset import ShardDataset
from vea_dist.data.shard_indexer import ShardIndexer
from vea_dist.storage import filesystem


def open_dataset(location, directory):
    return ShardDataset.open(str(location), indexer=ShardIndexer([str(directory)]))


def flip_pixel_byte(path, member_name):
    """Change an image, keeping the file's size and modification time."""
    status, content = path.stat(), bytearray(path.read_bytes())
    with tarfile.open(path) as archive:
        member = archive.getmember(member_name)
    content[member.offset_data + member.size - 20] ^= 1
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the clock may tick only every few ms
        path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("tar_type", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("prefix", ["", "./", "a.b/é", f"{'d' * 99}/"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_byte_ranges_give_the_samples_that_tarfile_reads(tmp_path, tar_type, prefix, is_remote):
    members = {"README": b"text", "._a.jpg": b""} | create_timm_members(0, 5) | {"n0_4.txt": b"x"}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_type) as archive:
        archive.add(tmp_path, "directory", recursive=False)
        for name, content in members.items():
            member = tarfile.TarInfo(prefix + name if name[0] == "n" else name)
            member.size, member.mtime = len(content), 1.5
            archive.addfile(member, io.BytesIO(content))
    location = f"{'memory:/' * is_remote}{tmp_path}/a.tar"
    filesystem.write_atomic(location, buffer.getvalue())
    expected = list(tar_format.unpack_shard(filesystem.HashingRangeReader(location)))
    dataset = ShardDataset.open(location)
    assert all(entry.end for entry in dataset.entries)
    assert list(dataset.iter_samples(dataset.entries)) == expected
    assert list(dataset.iter_samples(dataset.entries[1::3])) == expected[1::3]


def test_a_truncated_local_shard_is_rejected(tmp_path):
    path = write_tar(tmp_path / "a.tar", create_timm_members(0, 2))
    content = path.read_bytes()
    for length in range(0, len(content.rstrip(b"\0")) // 512 * 512 + 3 * 512, 256):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"a\.tar"):
            ShardDataset.open(str(path))


def test_only_a_changed_shard_or_a_damaged_index_is_scanned_again(tmp_path, monkeypatch, caplog):
    for index in range(2):
        write_tar(tmp_path / f"in/{index}.tar", create_timm_members(3 * index, 3))
    scanned, scan_shard = [], shard_indexer.scan_shard
    monkeypatch.setattr(
        shard_indexer,
        "scan_shard",
        lambda shard, *rest: scanned.append(shard.location[-5]) or scan_shard(shard, *rest),
    )

    def compute_checksum():
        scanned.clear()
        dataset = open_dataset(tmp_path / "in", tmp_path / "out")
        checksum = dataset.compute_checksum(dataset.entries[2:4])
        dataset.indexer.save()
        return checksum, scanned

    checksum, _ = compute_checksum()
    assert compute_checksum() == (checksum, [])
    (index_path,) = (tmp_path / "out").iterdir()
    index_path.write_bytes(index_path.read_bytes()[:-5])
    assert compute_checksum() == (checksum, ["0", "1"])
    flip_pixel_byte(tmp_path / "in/0.tar", "n0_0.jpg")  # which is not in use
    assert compute_checksum() == (checksum, ["0"])
    assert "0.tar changed since it was indexed" in caplog.text
    flip_pixel_byte(tmp_path / "in/1.tar", "n0_3.jpg")
    assert compute_checksum()[0] != checksum


def test_a_shard_that_changes_during_a_run_is_rejected(tmp_path):
    path = write_tar(tmp_path / "a.tar", create_timm_members(0, 2))
    dataset = ShardDataset.open(str(path))
    flip_pixel_byte(path, "n0_1.jpg")
    with pytest.raises(InputError, match="changed after it was indexed"):
        list(dataset.read(dataset.entries))
