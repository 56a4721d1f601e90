"""Matrix multiplication of 8-bit activations and 7-bit weights, on an x86 CPU."""

import torch
from torch import Tensor

from vea_dist.kernels.custom_backward import CustomBackward

# Without VNNI, two products are added in 16 bits with saturation: 2 * 255 * 63 is below 2**15.
# The weights have the lower precision, since activations have more outliers.
MAX_ACTIVATION, ACTIVATION_ZERO_POINT, MAX_WEIGHT = 127, 128, 63
# Adding this rounds a float32 to an integer in its low bits, which saves two passes over it.
ROUNDING_OFFSET = 2.0**23


def _compute_row_scales(matrix: Tensor, max_value: int) -> Tensor:
    """Return the factors, shape (..., 1), from integers up to `max_value` to each row's values."""
    magnitude = torch.maximum(matrix.amax(-1, keepdim=True), -matrix.amin(-1, keepdim=True))
    return (magnitude / max_value).clamp_min(torch.finfo(matrix.dtype).tiny)


class Int8Matrix:
    """A frozen float32 weight matrix, quantised with one scale for each output feature.

    It calls private operators that torch's compiler also calls.
    tests/unit/kernels/test_int8.py covers them.

    Args:
        matrix: Shape (out_features, in_features).
    """

    def __init__(self, matrix: Tensor) -> None:
        scales = _compute_row_scales(matrix, MAX_WEIGHT)
        integers = (matrix / scales).round_().to(torch.int8).contiguous()
        zero_point = torch.zeros(1, dtype=torch.long)
        self._weight = torch.ops.onednn.qlinear_prepack(integers, None), scales[:, 0], zero_point

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x @ matrix.T + bias`. Each row of `x` has its own scale, so rows are independent.

        Args:
            x: Shape (..., in_features), in float32.
            bias: Shape (out_features,).
        """
        scales = _compute_row_scales(x, MAX_ACTIVATION)
        # With a scalar offset, addcmul would not be vectorised.
        offset = x.new_full(x.shape[-1:], ROUNDING_OFFSET + ACTIVATION_ZERO_POINT)
        integers = torch.addcmul(offset, x, scales.reciprocal()).view(torch.int32).byte()
        activations = integers.contiguous(), 1.0, ACTIVATION_ZERO_POINT
        output = torch.ops.onednn.qlinear_pointwise(
            *activations, *self._weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        if bias is None:
            return output.mul_(scales)
        return torch.addcmul(bias, output, scales, out=output)


class Int8Linear:
    """A linear layer in int8, whose gradient with respect to its input is in int8 too.

    Args:
        matrix: Shape (out_features, in_features).
    """

    def __init__(self, matrix: Tensor) -> None:
        # The backward pass sums over the rows. It multiplies the gradient by their magnitudes,
        # since a small row would otherwise be rounded to zero, however large its gradient is.
        magnitudes = _compute_row_scales(matrix, 1)
        self._matrix, self._transpose = Int8Matrix(matrix), Int8Matrix((matrix / magnitudes).T)
        self._row_magnitudes = magnitudes[:, 0]

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return CustomBackward.apply(
            x,
            lambda x: self._matrix.multiply(x, bias),
            lambda gradient: self._transpose.multiply(gradient * self._row_magnitudes),
        )
