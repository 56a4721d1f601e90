"""Rank detection from the environment variables of torchrun, fabric run and srun."""

import pytest

from vea_dist import InputError
from vea_dist.distributed.environment import RankInfo, apply_fabric_environment, detect_rank_info
from vea_dist.options.commands import AttackOptions

TORCHRUN_ENVIRONMENT = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}


def create_srun_environment(task_count, layout, rank=3, local_rank=1):
    values = {
        "NTASKS": task_count,
        "STEP_NUM_TASKS": task_count,
        "STEP_TASKS_PER_NODE": layout,
        "PROCID": rank,
        "LOCALID": local_rank,
    }
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def test_ranks_are_read_from_the_launchers_environment():
    assert detect_rank_info(None, {}) is None
    assert detect_rank_info(None, create_srun_environment(4, "2(x2)")) == RankInfo(
        "srun", 3, 4, 1, 2
    )
    assert detect_rank_info(2, TORCHRUN_ENVIRONMENT | create_srun_environment(1, "1")) == RankInfo(
        "torchrun", 1, 2, 1, 2
    )


@pytest.mark.parametrize(
    ("devices", "env", "message"),
    [
        (2, create_srun_environment(1, "1"), "devices is 2, but srun started 1"),
        (4, create_srun_environment(4, "2(x2)"), "devices is 4, but srun started 2"),
        (None, create_srun_environment(5, "3,2"), "unequal task counts"),
        (None, {"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, "start vea with srun"),
        (None, {"SLURM_NNODES": "2"}, "has 2 nodes"),
        (3, TORCHRUN_ENVIRONMENT, "devices is 3, but torchrun started 2"),
        (
            None,
            TORCHRUN_ENVIRONMENT | {"LT_DEVICES": "2", "LT_NUM_NODES": "2"},
            "fabric run was asked",
        ),
        (None, TORCHRUN_ENVIRONMENT | create_srun_environment(2, "2"), "more than once"),
    ],
)
def test_an_inconsistent_launch_is_rejected(devices, env, message):
    with pytest.raises(InputError, match=message):
        detect_rank_info(devices, env)


@pytest.mark.parametrize("task_count", [1, 2])
def test_an_interactive_shell_is_not_a_launched_task(task_count):
    env = create_srun_environment(task_count, task_count, 0, 0) | {"SLURM_PTY_PORT": "4000"}
    assert detect_rank_info(4, env) is None
    assert detect_rank_info(2, env | TORCHRUN_ENVIRONMENT).launcher == "torchrun"


def test_fabric_flags_are_applied():
    options = AttackOptions(data="d", out="o", surrogates=["a"])
    applied = apply_fabric_environment(
        options, {"LT_PRECISION": "32-true", "LT_ACCELERATOR": "gpu"}
    )
    assert (applied.precision, applied.accelerator) == ("32", "cuda")
    with pytest.raises(InputError, match="precision is 32, but fabric run was given bf16"):
        apply_fabric_environment(applied, {"LT_PRECISION": "bf16-mixed"})
