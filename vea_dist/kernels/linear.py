"""Linear layers with frozen weights, which compute a gradient for their input alone."""

from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from vea_dist.kernels.convolution import is_dense_unpadded_conv
from vea_dist.kernels.custom_backward import CustomBackward
from vea_dist.kernels.int8 import Int8Linear
from vea_dist.runtime.policy import ExecutionPolicy

MIN_PACKED_SIZE = 1 << 18  # elements; packing does not speed up a smaller matrix
ROW_COUNT_HINT = 1024  # the packed layout works for any row count
MIN_INT8_FEATURES = 128  # the cost of quantising is linear in the width, and the saving quadratic
# By weight, shared by a surrogate's variants.
_packed_weights, _int8_layers = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()


# Private operators that torch's compiler also calls. tests/unit/kernels/test_linear.py covers them.
def _run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _pack_matrix(matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix, ROW_COUNT_HINT)


def _get_weight_and_transpose(weight: Tensor, policy: ExecutionPolicy) -> tuple[Tensor, Tensor]:
    """Return the weight matrix and its transpose, in oneDNN's packed layout if that is faster."""
    matrix = weight.flatten(1)
    is_persistent = isinstance(weight, nn.Parameter)  # weights pruned for one pass are not
    if not (policy.use_packed_weights and is_persistent and weight.numel() >= MIN_PACKED_SIZE):
        return matrix, matrix.T
    if weight not in _packed_weights:
        _packed_weights[weight] = _pack_matrix(matrix), _pack_matrix(matrix.T)
    return _packed_weights[weight]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, policy: ExecutionPolicy) -> Tensor:
    """Compute `F.linear` with the kernel that `policy` selects.

    Args:
        x: The input, shape (..., in_features).
        weight: Shape (out_features, in_features), or a convolution kernel to flatten to that.
        bias: Shape (out_features,).
        policy: Selects oneDNN or torch's default kernel.

    Returns:
        The output, shape (..., out_features).
    """
    if not policy.use_onednn_linear or x.ndim < 2:
        return F.linear(x, weight.flatten(1), bias)
    x = x.to(weight.dtype)  # autocast does not cover this operator
    matrix, transpose = _get_weight_and_transpose(weight, policy)
    if not x.requires_grad:
        return _run_onednn_linear(x, matrix, bias)
    return CustomBackward.apply(
        x, lambda x: _run_onednn_linear(x, matrix, bias), lambda g: _run_onednn_linear(g, transpose)
    )


def uses_int8(weight: Tensor, policy: ExecutionPolicy) -> bool:
    """Return whether `quantizable_linear` multiplies by `weight` in int8."""
    return policy.precision == "int8" and min(weight.shape[:2]) >= MIN_INT8_FEATURES


def quantizable_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, policy: ExecutionPolicy
) -> Tensor:
    """Like `linear`, but in int8 if `uses_int8`, except in predictions without a gradient."""
    if not (x.requires_grad and uses_int8(weight, policy)):
        return linear(x, weight, bias, policy)
    return _run_int8_linear(x, weight, bias)


@torch.compiler.disable
def _run_int8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight not in _int8_layers:
        _int8_layers[weight] = Int8Linear(weight.flatten(1))
    return _int8_layers[weight](x, bias)


class OneDnnLinear(nn.Module):
    """An `nn.Linear` with frozen weights that calls `linear`."""

    def __init__(self, layer: nn.Linear, policy: ExecutionPolicy) -> None:
        super().__init__()
        self.weight, self.bias, self.policy = layer.weight, layer.bias, policy
        self.in_features, self.out_features = layer.in_features, layer.out_features

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, self.policy)


class QuantizableLinear(OneDnnLinear):
    """An `nn.Linear` with frozen weights that calls `quantizable_linear`."""

    def forward(self, x: Tensor) -> Tensor:
        return quantizable_linear(x, self.weight, self.bias, self.policy)


class QuantizablePointwiseConv2d(nn.Module):
    """A 1x1 convolution that calls `quantizable_linear`, without a copy if it is channels-last."""

    def __init__(self, layer: nn.Conv2d, policy: ExecutionPolicy) -> None:
        super().__init__()
        self.weight, self.bias, self.policy = layer.weight, layer.bias, policy

    @staticmethod
    def supports_layer(layer: nn.Conv2d) -> bool:
        return is_dense_unpadded_conv(layer) and layer.kernel_size == layer.stride == (1, 1)

    def forward(self, x: Tensor) -> Tensor:
        output = quantizable_linear(x.movedim(1, -1), self.weight, self.bias, self.policy)
        return output.movedim(-1, 1)


class LinearPatchEmbed(nn.Module):
    """A convolution over non-overlapping patches as a linear layer, whose backward is faster.

    Args:
        layer: The convolution to replace, from (B, C, H, W) to (B, C_out, rows, columns).
        policy: Selects the kernel.
    """

    def __init__(self, layer: nn.Conv2d, policy: ExecutionPolicy) -> None:
        super().__init__()
        self.weight, self.bias, self.policy = layer.weight, layer.bias, policy

    @staticmethod
    def supports_layer(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
        if type(layer) is not nn.Conv2d:
            return False
        return is_dense_unpadded_conv(layer) and layer.kernel_size == layer.stride != (1, 1)

    def forward(self, x: Tensor) -> Tensor:
        height, width = self.weight.shape[-2:]
        rows, columns = x.shape[2] // height, x.shape[3] // width
        x = x[:, :, : rows * height, : columns * width]
        patches = x.unflatten(3, (columns, width)).unflatten(2, (rows, height))
        patches = patches.permute(0, 2, 4, 1, 3, 5).flatten(3)
        return linear(patches, self.weight, self.bias, self.policy).permute(0, 3, 1, 2)
