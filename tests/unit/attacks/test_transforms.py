"""Input diversity and the random resized crop, against torch's own resampling."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.data import create_batch

from benchmarks import plain
from vea_dist.attacks import transforms


def test_di_matches_the_reference(monkeypatch):
    class FixedSamples:
        def __init__(self, *values):
            self.values = list(values)

        def random(self, *_):
            return self.values.pop(0)

        randrange = randint = random

    image = torch.rand(1, 3, 224, 224)
    monkeypatch.setattr(plain, "random", FixedSamples(0.1, 230, 18, 4))  # side, left, top
    actual = transforms.resize_and_pad(image, [FixedSamples(0.1, 6.5 / 24, 4.5 / 19, 18.5 / 19)])
    torch.testing.assert_close(actual, plain.resize_and_pad(image), atol=1e-4, rtol=0)
    assert torch.equal(transforms.resize_and_pad(image, [FixedSamples(0.5)]), image)


@pytest.mark.parametrize("side", [32, 40])
def test_di_enlarges_pads_and_shrinks_each_image_with_its_own_samples(side):
    images = torch.rand(12, 3, side, side, dtype=torch.float64)
    actual = transforms.resize_and_pad(images, [random.Random(seed) for seed in range(12)])
    padded_size = round(side * 248 / 224)
    for seed, image in enumerate(images.split(1)):
        generator = random.Random(seed)
        if generator.random() < 0.5:
            enlarged_size = side + int(generator.random() * (padded_size - side))
            slack = padded_size - enlarged_size
            top, left = (int(generator.random() * (slack + 1)) for _ in range(2))
            image = F.interpolate(image, enlarged_size, mode="bilinear")
            image = F.pad(image, [left, slack - left, top, slack - top])
            image = F.interpolate(image, side, mode="bilinear")
        torch.testing.assert_close(actual[seed], image[0], atol=1e-12, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_zooming_is_bilinear_sampling_of_a_reflected_crop(seed):
    generator, images = random.Random(seed), create_batch(1, dtype=torch.float64)[0]
    scale = 1 + generator.uniform(0, 0.8) - generator.uniform(0, 0.3)
    offset_y, offset_x = (generator.uniform(-1, 1) * (abs(scale - 1) + 0.07) for _ in range(2))
    grid = F.affine_grid(
        images.new_tensor([[[scale, 0, offset_x], [0, scale, offset_y]]]), images.shape, False
    )
    expected = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    torch.testing.assert_close(
        transforms.apply_random_zoom(images, [random.Random(seed)], 0.3, 0.8, 0.07), expected
    )
