"""The parameters and random samples of one augmented forward pass."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from vea_dist import rng


class PassSampler:
    """Samples for one forward pass, in layer order. All images of the batch share each sample.

    Args:
        params: The augmentation's parameters, such as `{"tau": 0.3}`.
        device: The device of the model.
        *key: Determines all samples.
    """

    def __init__(self, params: Mapping[str, float], device: torch.device, *key: rng.Key) -> None:
        self.params, self.device = params, device
        self._python_rng = rng.create_python_rng(*key)
        self._generator = rng.create_torch_generator(device, *key)

    @torch.compiler.disable
    def sample_head_mask(self, head_count: int) -> Tensor:
        """Return a boolean CPU tensor, shape (heads,), that is False with probability `tau`."""
        mask = [self._python_rng.random() >= self.params["tau"] for _ in range(head_count)]
        return torch.tensor(mask, device="cpu")

    @torch.compiler.disable
    def sample_score_scale(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return samples of U(s - xi, s + xi), with `shape` (heads, queries, keys)."""
        # Four 16-bit samples from each 64-bit one: `uniform_` would cost as much as the attention.
        count = math.prod(shape)
        bits = torch.empty(-(-count // 4), dtype=torch.int64, device=self.device)
        bits.random_(-(2**63), None, generator=self._generator)
        samples = bits.view(torch.int16)[:count].view(shape).to(dtype)
        return samples.mul_(self.params["xi"] / 2**15).add_(self.params["s"])

    def sample_permutation(self, token_count: int) -> Tensor:
        """Return a uniformly random permutation of the token indices, shape (tokens,)."""
        return torch.randperm(token_count, generator=self._generator, device=self.device)
