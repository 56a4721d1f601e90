"""`vea submit` and `srun` under a real SLURM, which .ci/with-slurm starts."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.data import get_file_versions, read_json, read_pixels
from support.models import SURROGATES
from support.s3 import SECRET, wait_until

pytestmark = pytest.mark.skipif(
    "VEA_TEST_SLURM" not in os.environ, reason="needs the SLURM of .ci/with-slurm"
)

EXPERIMENT = {"targets": "bright", "steps": 2, "batch_size": 1, "precision": 32, "shard_size": 2}
TWO_TASKS = {"gpus": 0, "devices": 2, "cpus": 1, "partition": "test"}


def run_slurm_command(*argv):
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


def submit_jobs(vea, request, **options):
    jobs = dict(re.findall(r"(\w+): job (\d+)", vea("submit", **TWO_TASKS | options)))
    request.addfinalizer(lambda: subprocess.run(["scancel", *jobs.values()], check=False))
    return jobs


def get_job_states(jobs):
    return run_slurm_command(
        "squeue", "-hr", "-tall", "-o%T", "-j", ",".join(jobs.values())
    ).split()


def wait_for_jobs(jobs):
    active_states = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING"}
    wait_until(lambda: not active_states & set(get_job_states(jobs)), seconds=600, pause=0.5)
    return get_job_states(jobs)


def read_logs(directory="slurm-logs"):
    return "".join(path.read_text() for path in Path(directory).glob("*.log"))


def test_the_chain_runs_on_two_tasks_from_s3_to_s3(vea, image_directory, s3, request):
    settings = EXPERIMENT | {"surrogates": SURROGATES, "size": 32, "n_calls": 2, "sample_size": 3}
    vea(
        "run",
        **settings,
        source=image_directory,
        labels=image_directory / "labels.csv",
        out="local",
    )
    s3.files.put(f"{image_directory}/", f"{s3.url}/images/", recursive=True)
    special_name = "it's $(touch ran) `touch ran` %j; é"
    source = {"source": f"{s3.url}/images", "labels": f"{s3.url}/images/labels.csv"}
    jobs = submit_jobs(
        vea, request, **settings, **source, out=f"{s3.url}/{special_name}", logs=special_name
    )

    assert list(jobs) == ["prepare", "tune", "attack", "evaluate"]
    # The tuning job is an array of two.
    assert wait_for_jobs(jobs) == ["COMPLETED"] * 5, read_logs(special_name)
    assert read_logs(special_name).count("1 of 2 processes") >= 5
    assert not Path("ran").exists()
    assert SECRET not in "".join(path.read_text() for path in Path(special_name).iterdir())
    assert (
        s3.files.cat_file(f"{s3.url}/{special_name}/params.json")
        == Path("local/params.json").read_bytes()
    )
    adversarial = s3.download(f"{special_name}/vea_mi/adversarial", Path("adversarial"))
    assert read_pixels(adversarial) == read_pixels("local/vea_mi/adversarial")
    results = s3.download(f"{special_name}/vea_mi", Path("results")) / "results.json"
    assert read_json(results)["targets"] == read_json("local/vea_mi/results.json")["targets"]
    assert s3.files.exists(f"{s3.url}/{special_name}/report/index.html")


def test_a_job_at_its_time_limit_requeues_and_resumes(vea, clean, request, monkeypatch):
    settings = EXPERIMENT | {"surrogates": "slow", "method": "ens", "data": clean}
    vea("run", **settings, stages="attack", out="expected")
    monkeypatch.setenv("TOY_SECONDS", "0.5")
    jobs = submit_jobs(vea, request, **settings, stages="attack", out="out")
    out = Path("out/ens_mi/adversarial")
    before = wait_until(lambda: get_file_versions(out), seconds=300)

    # SLURM sends this signal shortly before the time limit.
    run_slurm_command("scancel", "--batch", "--signal=USR1", jobs["attack"])
    wait_until(lambda: get_job_states(jobs) == ["PENDING"], pause=0.5)
    assert not (out / "manifest.json").exists()
    run_slurm_command("scontrol", "update", f"JobId={jobs['attack']}", "StartTime=now")
    assert wait_for_jobs(jobs) == ["COMPLETED"], read_logs()
    assert before.items() <= get_file_versions(out).items()
    assert read_pixels(out) == read_pixels("expected/ens_mi/adversarial")


def test_a_failed_job_cancels_its_dependents(vea, request):
    jobs = submit_jobs(
        vea, request, **EXPERIMENT, surrogates="one", tune=False, source="no", out="out"
    )
    assert sorted(wait_for_jobs(jobs)) == ["CANCELLED", "CANCELLED", "FAILED"]
    assert "no does not exist" in read_logs()


def test_an_sbatch_error_gives_a_one_line_message(vea, clean):
    settings = EXPERIMENT | TWO_TASKS | {"surrogates": SURROGATES, "partition": "none"}
    assert "invalid partition" in vea.run_expecting_error(
        "submit", **settings, data=clean, out="out"
    )


def test_an_interactive_shell_is_not_a_task_but_a_step_started_in_it_is(tmp_path):
    (tmp_path / "rank.py").write_text(
        "from vea_dist.distributed.environment import detect_rank_info\n"
        "info = detect_rank_info(None)\n"
        "open('ranks.log', 'a').write(f'{info and info.world_size} ')"
    )
    run_script = f"{sys.executable} rank.py; true"
    shell = f"[ -t 0 ] || exit 0; {run_script}; srun --overlap -n2 bash -c '{run_script}'"
    master_fd, slave_fd = os.openpty()
    with open(master_fd), open(slave_fd) as terminal:
        command = ["srun", "-n2", "--pty", "bash", "-c", shell]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        subprocess.run(command, **streams, cwd=tmp_path, check=True, timeout=120)
    assert (tmp_path / "ranks.log").read_text() == "None 2 2 "


def test_two_devices_in_one_task_are_rejected(vea, clean):
    argv = vea.build_argv("attack", surrogates="one", data=clean, out="out", devices=2)
    process = subprocess.run(["srun", "-n1", "vea", *argv], capture_output=True, text=True)
    assert process.returncode == 2
    assert "devices is 2, but srun started 1" in process.stderr
