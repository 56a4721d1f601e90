"""Selects this rank's device, and checks that torch can use it."""

import os
import warnings

import torch

from vea_dist.distributed.environment import RankInfo
from vea_dist.errors import InputError


def select_device(rank_info: RankInfo, accelerator: str) -> torch.device:
    """Return this rank's device. A GPU becomes the current CUDA device.

    Raises:
        InputError: If there are too few GPUs, or torch does not support the GPU or its driver.
    """
    gpu_count = 0 if accelerator == "cpu" else torch.cuda.device_count()
    process_count = rank_info.local_world_size
    if gpu_count == 0 and accelerator == "cuda":
        raise InputError(f"accelerator is cuda, but torch finds no GPU. {_describe_requirements()}")
    if gpu_count == 0:
        return torch.device("cpu")
    if gpu_count >= process_count:
        return _initialize_gpu(rank_info.local_rank)
    if gpu_count == 1 and int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) >= process_count:
        return _initialize_gpu(0)  # SLURM shows each task only its own GPU
    raise InputError(f"{process_count} processes were started for {gpu_count} GPU(s).")


def _initialize_gpu(index: int) -> torch.device:
    """An old driver fails at initialisation, and an unsupported GPU at its first kernel."""
    device = torch.device("cuda", index)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_device(device)
            torch.ones(1, device=device).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0].partition(" Please ")[0].rstrip(".")
        raise InputError(
            f"torch cannot use GPU {index}: {cause}. {_describe_requirements()}"
        ) from error
    return device


def _describe_requirements() -> str:
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA version"
    return (
        f"torch {torch.__version__} is built for {build}. The build on PyPI needs NVIDIA driver "
        "580 or later, and a Turing (compute capability 7.5) or later GPU. Compare with "
        "nvidia-smi, and install a matching build of torch or set accelerator to cpu."
    )
