"""Marks for tests that need particular hardware."""

import pytest
import torch

from vea_dist.runtime.policy import has_int8

REQUIRES_INT8 = [
    pytest.mark.hardware,
    pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs AVX2"),
]
