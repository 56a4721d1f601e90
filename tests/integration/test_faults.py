"""Fault injection. VEA_FAULT_TRIALS sets the number of seeded trials, which cycle over FAULTS."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import fsspec
import psutil
import pytest
from support.data import read_pixels
from support.s3 import wait_until

from vea_dist.data.dataset import ShardDataset
from vea_dist.storage import filesystem

SHARD_COUNT = 7
SETTINGS = {
    "surrogates": "slow",
    "method": "ens",
    "base": "mi+di",
    "steps": 2,
    "precision": 32,
    "batch_size": 1,
    "shard_size": 2,
}


class FaultTrial:
    def __init__(self, vea, clean, seed, request):
        self.vea, self.request, self.random = vea, request, random.Random(seed)
        self.data, self.out = shutil.copytree(clean, "clean"), "out"
        self.files = fsspec.filesystem("file")
        self.repair = lambda: None
        self.shard_versions = {}

    def start_job(self, env=(), **changes):
        argv = self.vea.build_argv(
            "attack", **SETTINGS | {"data": self.data, "out": self.out, "devices": 2} | changes
        )
        job = subprocess.Popen(["vea", *argv], env=os.environ | {"TOY_SECONDS": "0.15"} | dict(env))
        self.request.addfinalizer(job.kill)
        return job

    def check_output(self):
        """Assert that shards are complete and immutable. Return whether the manifest exists."""
        finished = self.files.exists(f"{self.out}/manifest.json")
        for path in self.files.glob(f"{self.out}/*.tar"):
            name, info = os.path.basename(path), self.files.info(path)
            version = info["size"], info.get("ino"), info.get("mtime", info.get("LastModified"))
            if name not in self.shard_versions:
                assert self.files.cat_file(path) == Path("expected", name).read_bytes()
            assert self.shard_versions.setdefault(name, version) == version
        assert len(self.shard_versions) == SHARD_COUNT or not finished
        return finished

    def wait_for_random_progress(self):
        shard_count = self.random.randrange(4)
        wait_until(
            lambda: (
                self.check_output()
                or (
                    self.files.exists(f"{self.out}/progress")
                    and len(self.shard_versions) >= shard_count
                )
            )
        )
        time.sleep(self.random.random() * 0.6)

    def wait_for_exit(self, *jobs):
        wait_until(
            lambda: self.check_output() is None or all(job.poll() is not None for job in jobs), 300
        )
        exit_codes = [job.returncode for job in jobs]
        assert self.check_output() or all(exit_codes)
        return exit_codes


def send_signal(trial, signal_number):
    job = trial.start_job()
    trial.wait_for_random_progress()
    children = psutil.Process(job.pid).children()
    ranks = [process for process in children if "spawn_main" in " ".join(process.cmdline())]
    assert len(ranks) == 2
    trial.random.choice([*ranks, *ranks, psutil.Process(job.pid)]).send_signal(signal_number)
    assert trial.wait_for_exit(job) != [0]
    wait_until(lambda: all(has_exited(process) for process in ranks), 30)
    assert not trial.check_output()


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def send_sigkill(trial):
    send_signal(trial, signal.SIGKILL)


def send_sigterm(trial):
    send_signal(trial, signal.SIGTERM)


def raise_on_rank_1(trial):
    assert trial.wait_for_exit(
        trial.start_job({"TOY_FAILS_AT": str(trial.random.randint(3, 12))})
    ) != [0]


def disconnect_object_store(trial):
    s3 = trial.request.getfixturevalue("s3")
    trial.files, trial.out, trial.repair = s3.files, f"{s3.url}/out", s3.proxy.restore
    job = trial.start_job()
    trial.wait_for_random_progress()
    s3.proxy.bytes_left = trial.random.randint(3000, 9000)  # within the next shard's upload
    wait_until(lambda: s3.proxy.is_cut)
    if is_restored := trial.random.random() < 0.5:
        threading.Timer(6, s3.proxy.restore).start()
    assert (trial.wait_for_exit(job) == [0]) == is_restored


def fill_disk(trial):
    disk = Path("disk").absolute()
    disk.mkdir()
    size = f"size={trial.random.randint(16, 120)}k"
    if subprocess.run(["mount", "-t", "tmpfs", "-o", size, "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    trial.request.addfinalizer(lambda: subprocess.run(["umount", disk], check=True))
    trial.out = f"{disk}/out"
    trial.repair = lambda: subprocess.run(["mount", "-o", "remount,size=9m", disk], check=True)
    assert trial.wait_for_exit(trial.start_job()) != [0]
    assert "No space left on device" in trial.vea.capfd.readouterr().err


def truncate_input(trial):
    shard = trial.random.choice(sorted(Path(trial.data).glob("*.tar")))
    content = shard.read_bytes()
    shard.write_bytes(content[: trial.random.randrange(0, len(content), 256)])
    trial.repair = lambda: shard.write_bytes(content)
    assert trial.wait_for_exit(trial.start_job()) != [0]
    assert not Path(trial.out).exists()


def start_duplicate_job(trial):
    assert trial.wait_for_exit(trial.start_job(), trial.start_job(devices=1)) == [0, 0]


def start_conflicting_job(trial):
    first = trial.start_job(devices=1)
    trial.wait_for_random_progress()
    assert "seed=0 (stored), 1 (requested)" in trial.vea.run_expecting_error(
        "attack", **SETTINGS, data=trial.data, out=trial.out, seed=1
    )
    assert trial.wait_for_exit(first) == [0]


FAULTS = [
    send_sigkill,
    send_sigterm,
    raise_on_rank_1,
    disconnect_object_store,
    fill_disk,
    truncate_input,
    start_duplicate_job,
    start_conflicting_job,
    send_sigkill,
    send_sigterm,
]
TRIALS = range(int(os.environ.get("VEA_FAULT_TRIALS", 8)))


@pytest.mark.parametrize(
    "seed", TRIALS, ids=lambda seed: f"{seed}-{FAULTS[seed % len(FAULTS)].__name__}"
)
def test_no_sample_is_lost_or_duplicated(vea, clean, seed, request):
    vea("attack", **SETTINGS, data=clean, out="expected")
    assert len(read_pixels("expected")) == 13
    trial = FaultTrial(vea, clean, seed, request)
    FAULTS[seed % len(FAULTS)](trial)
    trial.repair()
    trial.check_output()
    vea(
        "attack",
        **SETTINGS,
        data=trial.data,
        out=trial.out,
        devices=trial.random.choice([1, 1, 1, 3]),
    )
    assert trial.check_output()
    actual, expected = (ShardDataset.open(location) for location in (trial.out, "expected"))
    assert actual.compute_checksum() == expected.compute_checksum()
    assert not any(
        name.endswith(filesystem.TEMPORARY_SUFFIX) for name in filesystem.list_file_sizes(trial.out)
    )
