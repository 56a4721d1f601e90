"""Device selection, with mocks of the GPUs and their driver."""

from unittest.mock import Mock

import pytest
import torch

from vea_dist import InputError
from vea_dist.distributed.device import select_device
from vea_dist.distributed.environment import RankInfo

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update it."
OLD_GPU = "CUDA error: no kernel image is available for execution on the device\nFor debugging"


@pytest.fixture(autouse=True)
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setattr(torch, "ones", Mock())
    monkeypatch.delenv("SLURM_GPUS_ON_NODE", raising=False)


def test_more_processes_than_gpus_are_rejected():
    with pytest.raises(InputError, match="2 processes were started for 1 GPU"):
        select_device(RankInfo("vea", 0, 2, 0, 2), "auto")


def test_a_task_that_sees_only_its_own_gpu_uses_it(monkeypatch):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    assert select_device(RankInfo("srun", 1, 2, 1, 2), "auto") == torch.device("cuda", 0)


def test_an_old_driver_is_an_input_error():
    torch.cuda.set_device.side_effect = RuntimeError(OLD_DRIVER)
    with pytest.raises(InputError, match=r"too old \(found version 12040\)\. torch .* driver 580"):
        select_device(RankInfo(), "auto")
    assert select_device(RankInfo(), "cpu") == torch.device("cpu")


def test_an_unsupported_gpu_is_an_input_error():
    torch.ones.side_effect = RuntimeError(OLD_GPU)
    with pytest.raises(InputError, match=r"no kernel image .* device\. torch .* Turing"):
        select_device(RankInfo(), "cuda")
