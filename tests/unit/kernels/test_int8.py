"""The int8 kernel, and the private oneDNN operators that it calls, against plain torch."""

import pytest
import torch
from support.hardware import REQUIRES_INT8
from support.models import assert_relative_error

from vea_dist.kernels.int8 import Int8Linear, Int8Matrix

pytestmark = REQUIRES_INT8


@pytest.fixture
def matrix():
    torch.manual_seed(0)
    return torch.randn(136, 200)


def test_it_matches_float32_at_any_scale_of_a_row_or_feature(matrix):
    matrix *= torch.logspace(-3, 3, 136)[:, None]
    x = torch.randn(200, 2, 3).permute(1, 2, 0) * torch.tensor([[1e-25], [1], [1e20]])
    relative_errors = (Int8Matrix(matrix).multiply(x) - x @ matrix.T).double() / (
        x.double().norm(dim=-1, keepdim=True) * matrix.norm(dim=1)
    )
    assert 0 < relative_errors.abs().max() < 0.006


def test_a_small_row_with_a_large_gradient_is_not_rounded_to_zero(matrix):
    magnitudes = torch.logspace(-3, 3, 136)
    matrix, gradient = matrix * magnitudes[:, None], torch.randn(4, 136) / magnitudes
    matrix[5] = 0
    x = torch.randn(4, 200, requires_grad=True)
    actual = torch.autograd.grad(Int8Linear(matrix)(x, None), x, gradient)
    assert_relative_error(actual, [gradient @ matrix], 0.03)


def test_the_bias_is_not_quantised(matrix):
    bias, x = 100 * torch.randn(136), torch.randn(2, 200)
    x[0] = 0
    output = Int8Matrix(matrix).multiply(x, bias)
    assert torch.equal(output[0], bias)
    assert_relative_error([output[1] - bias], [matrix @ x[1]], 0.03)


@pytest.mark.parametrize("sign", [-1, 1])
def test_the_largest_products_do_not_saturate(sign):
    output = Int8Matrix(torch.full((128, 256), float(sign))).multiply(torch.ones(4, 256))
    torch.testing.assert_close(output, torch.full((4, 128), 256.0 * sign))


def test_a_row_does_not_depend_on_the_others(matrix):
    x, quantized = torch.randn(50, 200), Int8Matrix(matrix)
    x[1], x[2, 5] = 1e6, torch.nan
    output = quantized.multiply(x)
    assert torch.equal(output[:1], quantized.multiply(x[:1]))
    assert output.isnan().any(1).nonzero().tolist() == [[2]]
