"""The choice of precision, kernels and float32 flags."""

import pytest
import torch
from support.models import Brightness, build_surrogate

from vea_dist import InputError
from vea_dist.runtime.policy import ExecutionPolicy

CPU = torch.device("cpu")


@pytest.mark.parametrize("has_avx512", [False, True])
def test_float32_uses_onednn_only_with_avx512(has_avx512, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": has_avx512})
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    assert ExecutionPolicy.from_device(CPU, 32).use_onednn_linear == has_avx512


@pytest.mark.parametrize(
    ("features", "allows_int8", "precision"),
    [
        ({"avx2": True, "avx512_bf16": True}, True, "bf16"),
        ({"avx2": True}, True, "int8"),
        ({"avx2": True}, False, "32"),
        ({"neon": True}, True, "32"),
    ],
)
def test_auto_precision_follows_the_processor(features, allows_int8, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert ExecutionPolicy.from_device(CPU, allows_int8=allows_int8).precision == precision


def test_int8_is_rejected_on_a_device_without_it():
    with pytest.raises(InputError, match="int8 needs an x86 CPU"):
        ExecutionPolicy.from_device(torch.device("meta"), "int8")


def get_float32_flags():
    backends = torch.backends
    flags = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
    return [flag.fp32_precision for flag in flags]


@pytest.mark.parametrize(
    "flags", [torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]
)
def test_tf32_is_off_during_a_run_and_restored_after_it(flags):
    default = get_float32_flags()
    flags.fp32_precision = "tf32"
    try:
        requested = get_float32_flags()
        with ExecutionPolicy.from_device(torch.device("cpu"), 32).deterministic_context():
            assert get_float32_flags() == ["ieee"] * 4
        build_surrogate(Brightness()).verify(32, 32)
        assert get_float32_flags() == requested != default
    finally:
        flags.fp32_precision = "none"
    assert get_float32_flags() == default
