"""Equivalent forms of PiT's and Visformer's convolutions, for which the kernels are faster."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def convert_to_dense_convolution(layer: nn.Conv2d) -> nn.Conv2d:
    """Give `layer` one group and a block-diagonal kernel, in place. cuDNN is slow with groups."""
    group_mask = torch.eye(layer.groups, dtype=layer.weight.dtype, device=layer.weight.device)
    group_mask = group_mask.repeat_interleave(layer.out_channels // layer.groups, dim=0)
    kernel = (group_mask[:, :, None, None, None] * layer.weight[:, None]).flatten(1, 2)
    layer.weight, layer.groups = _freeze_kernel(kernel), 1
    return layer


class PixelUnshuffleConv2d(nn.Module):
    """A convolution with kernel size 2 * stride, as a pixel unshuffle and one with stride 1.

    Args:
        layer: The convolution to replace, from (B, C, H, W) to (B, C_out, H_out, W_out).
    """

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.stride, self.bias = layer.stride[0], layer.bias
        self.weight = _freeze_kernel(F.pixel_unshuffle(layer.weight, self.stride))

    @staticmethod
    def supports_layer(layer: nn.Conv2d) -> bool:
        stride = layer.stride[0]
        overlaps_by_half = (
            layer.stride == (stride, stride) and layer.kernel_size == (2 * stride,) * 2
        )
        return is_dense_unpadded_conv(layer) and overlaps_by_half

    def forward(self, x: Tensor) -> Tensor:
        height, width = (length - length % self.stride for length in x.shape[2:])
        blocks = F.pixel_unshuffle(x[:, :, :height, :width].to(self.weight.dtype), self.stride)
        return F.conv2d(blocks, self.weight, self.bias)


def is_dense_unpadded_conv(layer: nn.Conv2d) -> bool:
    return layer.groups == 1 and layer.padding == (0, 0) and layer.dilation == (1, 1)


def _freeze_kernel(kernel: Tensor) -> nn.Parameter:
    return nn.Parameter(kernel.contiguous(memory_format=torch.channels_last), requires_grad=False)
