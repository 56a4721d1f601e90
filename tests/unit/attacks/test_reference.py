"""Each built-in method against a reference implementation, with the same random samples."""

import random
from itertools import product

import pytest
import torch
from support.data import create_batch
from support.models import build_vit

from benchmarks import plain
from vea_dist import Attack, rng
from vea_dist.attacks import transforms
from vea_dist.options.attack import DEFAULT_AUGMENTATION_PARAMS


@pytest.fixture
def models():
    return [build_vit(seed).double().requires_grad_(False) for seed in range(3)]


@pytest.mark.parametrize(
    ("method", "base"),
    [("ens", "i"), ("ens", "ti"), *product(["svre", "adaea", "smer"], ["mi", "ti"])],
)
def test_a_baseline_matches_the_reference(models, method, base, monkeypatch):
    images, labels = create_batch(dtype=torch.float64)
    sampler = random.Random(3)
    monkeypatch.setattr(rng, "create_python_rng", lambda *key: sampler)
    monkeypatch.setattr(plain, "random", random.Random(3))
    monkeypatch.setattr(
        plain, "blur", lambda tensor, blur=plain.blur: call_in_float64(blur, tensor)
    )
    actual = Attack(models, method=method, base=base, steps=2, precision=64)(images, labels)
    expected = plain.PlainAttack(models, images, labels, base, steps=2).run(method)
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("method", ["ens", "svre", "adaea", "smer"])
def test_a_baseline_on_di_matches_the_reference(models, method, monkeypatch):
    """Both use one generator, so their passes must get the same inputs in the same order."""
    images, labels = create_batch(dtype=torch.float64)
    generator = random.Random(3)
    monkeypatch.setattr(rng, "create_python_rng", lambda *key: generator)
    actual = Attack(models, method=method, base="di", steps=1, precision=64, batch_size=3)(
        images, labels
    )
    generator.seed(3)
    monkeypatch.setattr(plain, "random", generator)
    monkeypatch.setattr(
        plain, "resize_and_pad", lambda image: transforms.resize_and_pad(image, [generator])
    )
    reference = plain.PlainAttack(models, images, labels, "di", steps=1).run(method)
    torch.testing.assert_close(actual, reference, atol=1e-9, rtol=0)


def test_ens_in_float32_matches_the_reference():
    models, (images, labels) = [build_vit(0), build_vit(1)], create_batch()
    actual = Attack(models, method="ens", precision=32)(images, labels)
    assert (actual == plain.PlainAttack(models, images, labels).run("ens")).float().mean() > 0.995


def call_in_float64(function, tensor):
    torch.set_default_dtype(torch.float64)
    try:
        return function(tensor)
    finally:
        torch.set_default_dtype(torch.float32)


class KeyedSampling:
    """Replaces `torch` in the reference, so that its hooks get each pass's keyed samples."""

    def __init__(self, keys):
        self.keys = iter(keys)

    def __getattr__(self, name):
        return getattr(torch, name)

    def start_pass(self):
        key = next(self.keys)
        self.python_rng, self.block_index = rng.create_python_rng(*key), -1
        self.generator = rng.create_torch_generator(torch.device("cpu"), *key)

    def rand_like(self, tensor):
        samples = [self.python_rng.random() for _ in range(tensor.shape[1])]
        return tensor.new_tensor(samples)[:, None, None]

    def randperm(self, count, device):
        return torch.randperm(count, generator=self.generator)

    def empty_like(self, tensor):
        self.block_index += 1
        head_count, token_count = tensor.shape[1:3]
        # The last of the two blocks needs samples for the class token's query alone.
        self.shape = (head_count, 1 if self.block_index else token_count, token_count)
        return self

    def uniform_(self, low, high):
        words = torch.empty(torch.Size(self.shape).numel() // 4, dtype=torch.int64)
        samples = words.random_(-(2**63), None, generator=self.generator).view(torch.int16)
        return low + (high - low) * (samples.view(self.shape).double() / 2**16 + 0.5)


def test_vea_matches_the_reference_with_random_augmentations(models, monkeypatch):
    images, labels = create_batch(dtype=torch.float64)
    actual = Attack(models, steps=3, seed=5, precision=64)(images, labels)

    passes = product(range(3), range(len(models)), (1, 2), DEFAULT_AUGMENTATION_PARAMS)
    sampling = KeyedSampling((5, step, index, name, loop) for step, index, loop, name in passes)

    def augment(*arguments, augmented=plain.augmented):
        sampling.start_pass()
        return augmented(*arguments)

    monkeypatch.setattr(plain, "torch", sampling)
    monkeypatch.setattr(plain, "augmented", augment)
    params = [DEFAULT_AUGMENTATION_PARAMS] * 3
    expected = plain.PlainAttack(models, images, labels, steps=3, params=params).run("vea")
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=0)
