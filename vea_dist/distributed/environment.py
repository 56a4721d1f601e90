"""This process's rank, from the environment that torchrun, fabric run or srun sets."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import psutil

from vea_dist.errors import InputError
from vea_dist.options.groups import DeviceOptions

_FABRIC_ALIASES = {"32-true": "32", "bf16-mixed": "bf16", "gpu": "cuda"}


@dataclass(frozen=True)
class RankInfo:
    launcher: str = ""
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @property
    def node_count(self) -> int:
        return self.world_size // self.local_world_size


def detect_rank_info(devices: int | None, env: Mapping[str, str] = os.environ) -> RankInfo | None:
    """Return this process's rank, or None if no launcher started it.

    Raises:
        InputError: If `devices`, the launcher and the SLURM allocation disagree.
    """
    if _is_interactive_shell(env):
        env = {name: value for name, value in env.items() if not name.startswith("SLURM_")}
    if "LOCAL_WORLD_SIZE" in env and "RANK" in env:
        rank_info = _read_torchrun_environment(env)
    elif "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env:
        rank_info = _read_srun_environment(env)
    else:
        task_count = int(env.get("SLURM_NTASKS", 0))
        if (node_count := int(env.get("SLURM_NNODES", 1))) > 1:
            raise InputError(
                f"The SLURM allocation has {node_count} nodes, so start vea with srun."
            )
        if task_count and task_count != (devices or 1):
            raise InputError(
                f"The SLURM allocation has {task_count} task(s), but this launch would run "
                f"{devices or 1}. Request one task per device, and start vea with srun."
            )
        return None
    if devices not in (None, rank_info.local_world_size):
        raise InputError(
            f"devices is {devices}, but {rank_info.launcher} started {rank_info.local_world_size} "
            f"process(es) per node. Omit devices, or launch one process per device."
        )
    return rank_info


def _is_interactive_shell(env: Mapping[str, str]) -> bool:
    """Return whether this process was started from the shell of `srun --pty`.

    Jobs and steps that are launched from that shell inherit SLURM_PTY_PORT, but have no terminal.
    """
    if "SLURM_PTY_PORT" not in env:
        return False
    try:
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    except (KeyError, psutil.Error):
        return True


def _read_torchrun_environment(env: Mapping[str, str]) -> RankInfo:
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    launcher = "fabric run" if "LT_CLI_USED" in env else "torchrun"
    rank_info = RankInfo(launcher, *(int(env[name]) for name in names))
    devices = env.get("LT_DEVICES", "")
    if devices.isdigit() and int(devices) * int(env.get("LT_NUM_NODES", 1)) != rank_info.world_size:
        raise InputError(
            f"fabric run was asked for {devices} devices but started {rank_info.world_size}."
        )
    if "," in devices:
        raise InputError("Give fabric run a device count; select GPUs with CUDA_VISIBLE_DEVICES.")
    if rank_info.node_count == 1 and int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise InputError(f"srun started {launcher} more than once. Use only one of the launchers.")
    return rank_info


def _read_srun_environment(env: Mapping[str, str]) -> RankInfo:
    world_size = int(env["SLURM_STEP_NUM_TASKS"])
    layout = env.get("SLURM_STEP_TASKS_PER_NODE", str(world_size))  # such as 4(x2),3
    task_counts = set(re.sub(r"\(x\d+\)", "", layout).split(","))
    if len(task_counts) > 1:
        raise InputError(f"The nodes have unequal task counts ({layout}). Set --ntasks-per-node.")
    rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
    return RankInfo("srun", rank, world_size, local_rank, int(task_counts.pop()))


def apply_fabric_environment[Options: DeviceOptions](
    options: Options, env: Mapping[str, str] = os.environ
) -> Options:
    """Apply the flags of `fabric run`, which it passes in variables that a Trainer never reads."""
    for name in {"accelerator", "precision"} & options.get_names():
        flag = env.get(f"LT_{name.upper()}", "auto")
        flag = _FABRIC_ALIASES.get(flag, flag)
        if flag != "auto":
            if (value := getattr(options, name)) not in ("auto", flag):
                raise InputError(f"{name} is {value}, but fabric run was given {flag}.")
            options = replace(options, **{name: flag})  # type: ignore[arg-type]
    return options
