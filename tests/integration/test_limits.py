"""Oversized input is rejected before it is read, under memory and CPU time limits."""

import gzip
import struct
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")

# Torch alone maps gigabytes, so the memory limit is relative to the usage after the imports.
LIMITED_MAIN = """
import resource, sys, psutil, webdataset
import vea_dist.cli, vea_dist.commands.export, vea_dist.commands.prepare
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (200 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(psutil.Process().cpu_times()[:2])) + 10,) * 2)
sys.exit(vea_dist.cli.main())
"""


def write_oversized_image():
    def encode_chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = encode_chunk(b"IHDR" + struct.pack(">IIBBBBB", 13_000, 13_000, 8, 2, 0, 0, 0))
    Path("a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT" + zlib.compress(bytes(9999)))
    )
    return "prepare --source .", "160,000,000 pixels"


def write_oversized_member(kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("a.png")
    member.size, member.type = 1 << 30, kind
    Path("a.tgz").write_bytes(gzip.compress(member.tobuf() + bytes(1 << 20)))
    return "export --data a.tgz", "512 MiB"


def write_oversized_tar_header():
    return write_oversized_member(tarfile.XHDTYPE)


def write_oversized_config():
    with open("c.yaml", "wb") as file:
        file.truncate(1 << 32)
    return "prepare --config c.yaml", "1 MiB"


def write_alias_expansion_config():
    levels = [f"  - &a{level + 1} [{', '.join([f'*a{level}'] * 10)}]" for level in range(12)]
    Path("c.yaml").write_text("\n".join(["source:", "  - &a0 x", *levels]))
    return "prepare --config c.yaml", "aliases expand"


@pytest.mark.parametrize(
    "write_input",
    [
        write_oversized_image,
        write_oversized_member,
        write_oversized_tar_header,
        write_oversized_config,
        write_alias_expansion_config,
    ],
)
def test_oversized_input_is_rejected(write_input, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, message = write_input()
    process = subprocess.run(
        [sys.executable, "-c", LIMITED_MAIN, *command.split(), "--out", "out"],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 2, process.stderr
    assert message in process.stderr
    assert not Path("out").exists()
