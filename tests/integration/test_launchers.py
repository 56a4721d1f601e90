"""Jobs with several processes, under each launcher."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from support.data import read_json, read_pixels, write_tar
from support.models import SURROGATES
from support.s3 import find_free_ports

DETERMINISTIC_OPTIONS = {"surrogates": SURROGATES, "steps": 2, "batch_size": 1, "precision": 32}


@pytest.mark.parametrize(
    ("devices", "shard_size"), [(2, 3), (3, 8)], ids=["uneven", "fewer shards than devices"]
)
def test_any_number_of_processes_gives_the_same_experiment(vea, clean, devices, shard_size):
    settings = DETERMINISTIC_OPTIONS | {
        "data": clean,
        "base": "mi+di",
        "targets": "bright",
        "n_calls": 2,
        "sample_size": 5 - devices,
    }
    vea("run", **settings, out="one")
    output = vea("run", **settings, out="many", devices=devices, shard_size=shard_size)
    assert f"1 of {devices} processes" in output
    assert Path("many/params.json").read_bytes() == Path("one/params.json").read_bytes()
    assert read_pixels("many/vea_mi+di/adversarial") == read_pixels("one/vea_mi+di/adversarial")
    assert (
        Path("many/vea_mi+di/results.predictions.csv").read_bytes()
        == Path("one/vea_mi+di/results.predictions.csv").read_bytes()
    )


def test_on_a_terminal_processes_end_without_reporting_leaks(vea, clean):
    master_fd, slave_fd = os.openpty()
    argv = vea.build_argv("attack", **DETERMINISTIC_OPTIONS, data=clean, out="out", devices=2)
    output = b""
    with subprocess.Popen(["vea", *argv], stderr=slave_fd) as job:
        os.close(slave_fd)
        # On Linux, a read raises EIO at the end of the output.
        with open(master_fd, "rb", buffering=0) as file, suppress(OSError):
            while chunk := file.read(4096):
                output += chunk
    assert job.returncode == 0
    assert b"adversarial images" in output
    assert b"leak" not in output


def test_torchrun_on_two_nodes_gives_the_same_images(vea, clean):
    vea("attack", **DETERMINISTIC_OPTIONS, data=clean, out="one")
    (port,) = find_free_ports(1)
    flags = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {port} -m vea_dist"
    argv = vea.build_argv("attack", **DETERMINISTIC_OPTIONS, data=clean, out="many")
    nodes = [
        subprocess.Popen(["torchrun", f"--node-rank={node}", *flags.split(), *argv])
        for node in (0, 1)
    ]
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert read_pixels("many") == read_pixels("one")


def test_concurrent_tuning_jobs_write_the_same_parameters(vea, clean):
    settings = DETERMINISTIC_OPTIONS | {"data": clean, "n_calls": 2, "sample_size": 2}
    vea("tune", **settings, out="one.json")
    jobs = [
        subprocess.Popen(["vea", *vea.build_argv("tune", **settings, only=index, out="p.json")])
        for index in (0, 1)
    ]
    assert [job.wait(300) for job in jobs] == [0, 0]
    assert read_json("p.json") == read_json("one.json")


def test_an_error_on_rank_1_gives_a_one_line_message(vea, clean):
    Path("in").mkdir()
    Path("in/a.tar").write_bytes((clean / "shard-000000.tar").read_bytes())
    write_tar(Path("in/b.tar"), {"z.png": b"junk", "z.cls": b"0"})
    assert "not a readable image" in vea.run_expecting_error(
        "attack", **DETERMINISTIC_OPTIONS, data="in", out="out", devices=2
    )


def test_a_checkpoint_left_by_lightning_under_slurm_is_ignored(vea, clean, monkeypatch):
    Path("hpc_ckpt_1.ckpt").write_bytes(b"invalid")
    for name in ("NTASKS", "STEP_NUM_TASKS", "STEP_TASKS_PER_NODE"):
        monkeypatch.setenv(f"SLURM_{name}", "1")
    for name in ("PROCID", "LOCALID"):
        monkeypatch.setenv(f"SLURM_{name}", "0")
    vea("attack", **DETERMINISTIC_OPTIONS, data=clean, out="out")
    assert len(read_pixels("out")) == 13
