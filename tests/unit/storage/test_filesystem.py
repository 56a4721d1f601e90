"""Atomic writes on the local file system, and URL redaction."""

import errno
import os
import shutil
from unittest import mock

import pytest

from vea_dist.errors import redact
from vea_dist.storage import filesystem


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    filesystem.write_atomic(f"{tmp_path}/a", b"old")
    monkeypatch.setattr(os, "fsync", lambda _: os.write(-1, b""))
    with pytest.raises(OSError, match=f"{tmp_path}/a"):
        filesystem.write_atomic(f"{tmp_path}/a", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a"),
        ("sftp://me:secret@host:22/a", "sftp://host:22/a"),
        ("https://token@host/a.tar?X-Signature=abc&b=c", "https://host/a.tar"),
        ("s3://bucket/me@home/shard-??.tar", "s3://bucket/me@home/shard-??.tar"),
        ("abfss://data@me.dfs.core.windows.net/a?sig=b", "abfss://data@me.dfs.core.windows.net/a"),
        ("abfs://me:se/cr+et@account/a", "abfs://account/a"),
        ("abfs://c2VjcmV0==@account/a", "abfs://account/a"),
        ("abfs://secret@data@account/a", "abfs://account/a"),
        ("http://host:80/me@home", "http://host:80/me@home"),
    ],
)
def test_credentials_are_redacted_from_urls(url, expected):
    assert redact(f'see "{url}" now') == f'see "{expected}" now'


@pytest.mark.parametrize("write_file", [filesystem.write_atomic, filesystem.create_exclusive])
def test_a_write_survives_another_jobs_cleanup(tmp_path, monkeypatch, write_file):
    directory, removed = tmp_path / "out", []

    def clean_up_once(_):
        if not removed:
            removed.extend(os.listdir(directory))
            shutil.rmtree(directory)

    monkeypatch.setattr(os, "fsync", clean_up_once)
    write_file(f"{directory}/a", b"new")
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == {"a": b"new"}
    names = [*removed, "x.partial", ".x.partial", f"{removed[0]}.bak"]
    assert list(map(filesystem.is_temporary_name, names)) == [True, False, False, False]


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EIO])
def test_a_file_is_created_once_without_hard_links(tmp_path, monkeypatch, code):
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(code, os.strerror(code))))
    assert filesystem.create_exclusive(f"{tmp_path}/a", b"first")
    assert not filesystem.create_exclusive(f"{tmp_path}/a", b"second")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"first"}
