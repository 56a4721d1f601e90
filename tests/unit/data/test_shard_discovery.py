"""Every shard and image of an input is read, or is named in an error."""

import bz2
import gzip
import lzma
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from support.data import create_image, encode_image, write_tar

from vea_dist import InputError
from vea_dist.data import image_directory
from vea_dist.data.dataset import ShardDataset

STORED_OUTPUT = Path(__file__).parents[2] / "stored/format-1/out"
COMPRESSORS = {
    ".TAR": bytes,
    ".tar.gz": gzip.compress,
    ".tar.bz2": bz2.compress,
    ".tbz2": bz2.compress,
    ".tar.xz": lzma.compress,
    ".TXZ": lzma.compress,
    ".tar.zst": lambda content: import_module("compression.zstd").compress(content),
}


def write_shard(path):
    return write_tar(path, {f"{path.name[0]}.png": encode_image(create_image(1))})


def read_keys(location):
    return [entry.key for entry in ShardDataset.open(str(location)).entries]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_shards_are_read_in_full(tmp_path, suffix):
    compress, path = COMPRESSORS[suffix], write_shard(tmp_path / f"b{suffix}")
    other, content = write_shard(tmp_path / "a.tar").read_bytes(), path.read_bytes()
    compressed = compress(content)
    for valid in (compressed, compress(content[:700]) + compress(content[700:])):
        path.write_bytes(valid)
        assert read_keys(tmp_path) == ["a", "b"]
    truncated = [compressed[:1000], *([] if compress is bytes else [compressed[:-2]])]
    for invalid in (*truncated, compressed + compress(other)):
        path.write_bytes(invalid)
        with pytest.raises(InputError, match=f"b{suffix} is truncated"):
            read_keys(tmp_path)


@pytest.mark.parametrize("name", ["more/b.tar", "b.zip", "b.tar.lz4", "b.tar.gz.001", "b.zst"])
def test_other_archives_are_named_in_an_error(tmp_path, name):
    write_shard(tmp_path / "a.tar")
    write_shard(tmp_path / name)
    with pytest.raises(InputError, match=name):
        read_keys(tmp_path)


def test_the_suggested_pattern_reads_subdirectories(tmp_path):
    write_shard(tmp_path / "a.tar")
    write_shard(tmp_path / "more/b.tar")
    assert read_keys(tmp_path / "**/*.tar*") == ["a", "b"]


def test_sidecar_files_and_attack_outputs_are_not_input(tmp_path):
    for name in ("a.tar", "b.tar.sha256", "labels.csv.gz", ".cache/c.tar"):
        write_shard(tmp_path / name)
    shutil.copytree(STORED_OUTPUT / "vea_mi", tmp_path / "run/vea_mi")
    assert read_keys(tmp_path) == ["a"]
    shutil.copytree(STORED_OUTPUT / "clean", tmp_path / "prepared")
    with pytest.raises(InputError, match="prepared/shard-000000"):
        read_keys(tmp_path)


@pytest.mark.parametrize("name", ["n01440764", "b.png", "b.tar"])
@pytest.mark.parametrize("read", [read_keys, image_directory.find_images])
def test_a_dangling_symlink_is_named_in_an_error(tmp_path, name, read):
    write_shard(tmp_path / "a.tar")
    create_image(1).save(tmp_path / "a.png")
    (tmp_path / ".#lock").symlink_to("missing")
    (tmp_path / name).symlink_to("unmounted")
    with pytest.raises(InputError, match=f"{name} is a dangling symlink"):
        read(str(tmp_path))
