"""Keyed random number generators: a sample depends on its key, never on earlier samples."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

Key = int | str


def derive_seed(*key: Key) -> int:
    """Return a 63-bit seed that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def create_python_rng(*key: Key) -> random.Random:
    """Return a generator for scalars, which the host can use without synchronising a device."""
    return random.Random(derive_seed(*key))


def create_torch_generator(device: torch.device, *key: Key) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(*key))


def hash_images(images: torch.Tensor) -> list[str]:
    """Return a key for each image, (B, C, H, W), that is independent of the rest of the batch."""
    pixels = images.detach().float().cpu().contiguous().numpy()
    return [hashlib.sha256(image.tobytes()).hexdigest()[:16] for image in pixels]


def hash_to_bytes(count: int, *key: Key) -> torch.Tensor:
    """Return `count` uniform uint8 values that depend on `key` alone."""
    content = hashlib.shake_128(repr(key).encode()).digest(count)
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


@contextmanager
def seed_global_generators(device: torch.device, *key: Key) -> Iterator[Callable[[], bool]]:
    """Seed the global generators of torch, NumPy and Python, and restore them on exit.

    Yields:
        A function that returns whether any of them has been used since it was seeded.
    """
    generators = [torch.default_generator]
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])

    def get_states() -> list[object]:
        _, numpy_state, *numpy_position = np.random.get_state()
        torch_states = [generator.get_state().numpy().tobytes() for generator in generators]
        return [random.getstate(), np.asarray(numpy_state).tobytes(), numpy_position, torch_states]

    seed = derive_seed(*key)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            for generator in generators:
                generator.manual_seed(seed)
            seeded_states = get_states()
            yield lambda: get_states() != seeded_states
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
