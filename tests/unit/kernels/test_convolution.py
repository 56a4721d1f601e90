"""The convolution forms against `nn.Conv2d`."""

import torch
from torch import nn

from vea_dist.kernels.convolution import PixelUnshuffleConv2d, convert_to_dense_convolution


def test_pixel_unshuffle_convolution_matches_conv2d_with_a_remainder():
    layer, images = torch.nn.Conv2d(3, 5, 6, stride=3), torch.rand(2, 3, 14, 16)
    assert PixelUnshuffleConv2d.supports_layer(layer)
    torch.testing.assert_close(PixelUnshuffleConv2d(layer)(images), layer(images))


def test_dense_convolution_matches_a_grouped_one():
    layer, images = nn.Conv2d(4, 6, 3, groups=2), torch.rand(2, 4, 5, 5)
    expected = layer(images)
    torch.testing.assert_close(convert_to_dense_convolution(layer)(images), expected)
    assert layer.groups == 1
