"""Ctrl-C, which a terminal sends to the whole process group."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from support.data import get_file_versions
from support.s3 import wait_until

from vea_dist import cli
from vea_dist.interrupt import INTERRUPT_MESSAGE
from vea_dist.pipeline.attack_module import AttackModule

SETTINGS = {"surrogates": "slow", "method": "ens", "steps": 2, "batch_size": 1, "shard_size": 1}


@pytest.fixture
def start_job(request):
    def start(argv, **env):
        job = subprocess.Popen(
            ["vea", *argv],
            env=os.environ | env,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        request.addfinalizer(job.kill)
        return job

    return start


def interrupt_job(job):
    os.killpg(job.pid, signal.SIGINT)
    _, stderr = job.communicate(timeout=15)  # it returns once the workers have exited too
    assert job.returncode == 130, stderr
    assert stderr.count(INTERRUPT_MESSAGE) == 1
    assert "Traceback" not in stderr


def test_inside_a_lightning_job(vea, clean, monkeypatch, capfd):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(AttackModule, "predict_step", raise_interrupt)
    handler = signal.getsignal(signal.SIGINT)
    assert cli.main(vea.build_argv("attack", **SETTINGS, data=clean, out="out")) == 130
    assert INTERRUPT_MESSAGE in capfd.readouterr().err
    assert signal.getsignal(signal.SIGINT) is handler


def test_with_two_devices(vea, clean, start_job):
    argv = vea.build_argv("attack", **SETTINGS, data=clean, out="out", devices=2)
    job = start_job(argv, TOY_SECONDS="0.2")
    wait_until(lambda: get_file_versions(Path("out")))
    interrupt_job(job)
    assert not Path("out/manifest.json").exists()


def test_with_a_stalled_store(vea, clean, s3, start_job):
    argv = vea.build_argv("attack", **SETTINGS, data=clean, out=f"{s3.url}/out")
    job = start_job(argv, TOY_SECONDS="0.1")
    wait_until(lambda: s3.files.glob(f"{s3.url}/out/*.tar"), pause=0.1)
    s3.proxy.is_stalled = True
    wait_until(lambda: s3.proxy.discarded_byte_count)
    interrupt_job(job)
