"""The input defences of target models."""

import numpy as np
import pytest
import torch
from PIL import Image
from support.data import create_batch, encode_image

from vea_dist.data.images import decode_image
from vea_dist.models import defences


@pytest.fixture
def images():
    return (create_batch()[0] * 255).round() / 255


def test_bit_depth_reduction_leaves_evenly_spaced_levels(images):
    levels = defences.reduce_bit_depth(images, 2).unique().tolist()
    assert levels == pytest.approx([0, 1 / 3, 2 / 3, 1])


def test_jpeg_compression_matches_pillow(images):
    image = Image.fromarray((images[0] * 255).round().byte().permute(1, 2, 0).numpy())
    expected = decode_image(encode_image(image, "JPEG", quality=50), "")
    actual = (defences.compress_jpeg(images, 50)[0] * 255).round().permute(1, 2, 0).numpy()
    assert np.abs(actual - expected).mean() < 1


def test_resize_and_pad_is_independent_of_the_batch(images):
    padded = defences.resize_and_pad(images, 50)
    assert (padded == 0).any()
    assert torch.equal(padded[1:], defences.resize_and_pad(images[1:], 50))
