"""`vea submit` with an sbatch that runs each job script at once, and `vea fetch`."""

import os
import re
from pathlib import Path

import pytest
import yaml

from vea_dist.options.loader import load_options

EXPERIMENT = {"data": "d", "out": "o", "surrogates": "one", "targets": "bright", "method": "ens"}
MOCKS = {
    "sbatch": 'while [[ $1 == --* ]]; do shift; done; bash "$@" && echo 1',
    "srun": 'echo "$@" >>srun.log',
    "scancel": 'echo "$@" >>scancel.log',
}


@pytest.fixture(autouse=True)
def mock_slurm(tmp_path, monkeypatch):
    for name, script in MOCKS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ("report", ["report"]),
        ("evaluate", ["evaluate"]),
        ("evaluate,report", ["evaluate report"]),
        ("attack,report", ["attack", "report"]),
    ],
)
def test_jobs_run_exactly_the_requested_stages(vea, stages, expected):
    vea("submit", **EXPERIMENT, stages=stages)
    assert re.findall(r"--stages ([a-z ]*[a-z])", Path("srun.log").read_text()) == expected


@pytest.mark.parametrize("option", [{"audit": True}, {"epsilons": ["2/255", "4/255"]}])
def test_an_audit_is_one_job(vea, option):
    vea("submit", data="d", out="o", targets="bright", surrogates="one", **option)
    (line,) = Path("srun.log").read_text().splitlines()
    config = re.search(r"vea_dist audit --config (\S+)$", line)[1]
    expected = [2 / 255, 4 / 255] if "epsilons" in option else None
    assert load_options("audit", {"config": config}).epsilons == expected


def test_stages_without_work_are_rejected(vea):
    assert "no work in the stages" in vea.run_expecting_error(
        "submit", **EXPERIMENT, stages="prepare"
    )
    assert not Path("slurm-logs").exists()


def test_grid_surrogates_are_checked_before_submission(vea):
    grid = "{surrogates: [one, no_such_model]}"
    assert "no_such_model" in vea.run_expecting_error("submit", **EXPERIMENT, grid=grid)
    assert not Path("srun.log").exists()


def test_the_settings_file_keeps_arguments(vea):
    models = {"mine": {"module": "torch.nn:Identity", "arguments": {"token": "hunter2"}}}
    vea("submit", **EXPERIMENT | {"surrogates": "mine", "targets": "mine"}, models=models)
    (settings,) = Path("slurm-logs").glob("*.yaml")
    assert yaml.safe_load(settings.read_text())["models"]["mine"]["arguments"]["token"] == "hunter2"


def replace_sbatch(script):
    """Log each command line to sbatch.log, and run `script` with the call's number in $id."""
    Path("sbatch").write_text(
        f'#!/bin/bash\necho "$@" >>sbatch.log\nid=$(wc -l <sbatch.log)\n{script}\n'
    )


def read_sbatch_calls():
    return Path("sbatch.log").read_text().splitlines()


@pytest.mark.parametrize("output", ["$id", "$id;cluster", "Submitted batch job $id"])
def test_banners_are_not_job_ids(vea, output):
    replace_sbatch(f'printf "Welcome \\xe9\\n2027\\n{output}\\nQuota: 90 of 100\\n"')
    assert "attack: job 1\nevaluate: job 2\n" in vea("submit", **EXPERIMENT)
    assert "--dependency=afterok:1 " in read_sbatch_calls()[1]


def test_a_missing_job_id_cancels_the_chain(vea):
    replace_sbatch("if ((id == 1)); then echo 1; else echo Welcome; fi")
    assert "no id for the evaluate job" in vea.run_expecting_error("submit", **EXPERIMENT)
    assert Path("scancel.log").read_text() == "1\n"


def test_a_partition_that_demands_a_gpu_gets_one_for_prepare(vea):
    replace_sbatch("[[ $* == *--gres=gpu:* ]] && echo $id")
    output = vea(
        "submit", source="s", out="o", surrogates="one", targets="bright", method="ens", gpus=4
    )
    assert "prepare:partition=" in output
    gpu_counts = [re.findall(r"--gres=gpu:(\d)", call) for call in read_sbatch_calls()]
    assert gpu_counts == [[], ["1"], ["4"], ["4"]]


def test_a_jobs_own_options_come_last_and_apply_to_it_alone(vea):
    replace_sbatch("echo $id")
    entries = ["evaluate:time=0:30:00", "time=9:00:00", "attack:gres=gpu:a100:1"]
    vea("submit", **EXPERIMENT, sbatch=entries)
    attack, evaluate = read_sbatch_calls()
    assert "--time=9:00:00 --gres=gpu:a100:1 /" in attack
    assert "--time=9:00:00 --time=0:30:00 /" in evaluate
    assert "Did you mean 'attack'" in vea.run_expecting_error(
        "submit", **EXPERIMENT, sbatch="atack:mem=1G"
    )


@pytest.mark.parametrize(
    ("option", "stage"), [({"method": "ens"}, "attack"), ({"audit": True}, "audit")]
)
def test_a_dry_run_prints_the_scripts_and_submits_nothing(vea, option, stage):
    replace_sbatch("echo $id")
    output = vea(
        "submit", data="d", out="o", targets="bright", surrogates="one", dry_run=True, **option
    )
    assert re.search(rf"^sbatch .*--gres=gpu:1 .*{stage}\.sbatch", output, re.MULTILINE)
    assert f"#SBATCH --job-name=vea-{stage}" in output
    assert "srun --kill-on-bad-exit" in output
    assert not Path("sbatch.log").exists()
    assert not Path("slurm-logs").exists()


def test_fetch_includes_grid_surrogates(vea):
    Path("c.yaml").write_text("surrogates: one\ngrid:\n- surrogates: [[one, two], slow]\n- q: 1")
    assert re.findall(r"(\w+) is ready", vea("fetch", config="c.yaml")) == ["one", "two", "slow"]
