"""Random subsets of a dataset that depend on its keys alone."""

import random
from collections.abc import Collection


def sample_keys(keys: Collection[str], count: int | None, seed: str) -> set[str]:
    """Select a random subset that does not depend on the order of `keys`.

    Args:
        keys: Unique sample keys.
        count: The subset's size, or None for all keys.
        seed: The seed of the random number generator.

    Returns:
        The selected keys.
    """
    if count is None or count >= len(keys):
        return set(keys)
    return set(random.Random(seed).sample(sorted(keys), count))
