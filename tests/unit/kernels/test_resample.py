"""Resizing by matrix multiplication against `F.interpolate`."""

import pytest
import torch
import torch.nn.functional as F
from support.data import create_batch

from vea_dist.kernels.resample import resize


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(20, 24), (45, 45)])
def test_resize_matches_interpolate(mode, size):
    images = create_batch()[0]
    expected = F.interpolate(images, size, mode=mode, antialias=True).clamp(0, 1)
    torch.testing.assert_close(resize(images, size, mode), expected, atol=1e-5, rtol=0)
