"""The interface between an augmentation and a model's injection points."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vea_dist.errors import InputError
from vea_dist.surrogates.sampling import PassSampler


class ModelAugmentation:
    """Applies the samples of a `PassSampler` at a model's injection points.

    Attributes:
        modifies_attention: Whether attention layers use `get_attention_arguments`.
        modifies_mlp: Whether MLP outputs pass through `transform_mlp_output`.
        mixes_tokens: Whether a token's MLP output depends on other tokens.
        is_optional: Whether a model that cannot take the augmentation runs without it.
    """

    modifies_attention = modifies_mlp = mixes_tokens = is_optional = False
    _samplers: Sequence[PassSampler] = ()
    _pass_index = 0

    @contextmanager
    def use_samplers(self, *samplers: PassSampler) -> Iterator[None]:
        """Provide a sampler for each pass in the batch. A model cannot take them as arguments."""
        self._samplers = samplers
        try:
            yield
        finally:
            self._samplers, self._pass_index = (), 0

    @property
    def sampler(self) -> PassSampler:
        """The sampler of the current pass."""
        if not self._samplers:
            raise InputError("An augmented surrogate cannot use gradient checkpointing.")
        return self._samplers[self._pass_index]

    def map_passes(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply `function` to the rows of each pass in `x`, with `sampler` set to that pass's."""
        if len(self._samplers) <= 1:
            return function(x)
        outputs = []
        for index, rows in enumerate(x.chunk(len(self._samplers))):
            self._pass_index = index
            outputs.append(function(rows))
        return torch.cat(outputs)

    def get_attention_arguments(self, shape: Sequence[int], dtype: torch.dtype) -> dict[str, Any]:
        """Return `head_mask`, `score_scale` or `gradient_scale` for one attention layer.

        Args:
            shape: The shape of one image's attention probabilities, (heads, queries, keys).
            dtype: Their type.
        """
        return {}

    def transform_mlp_output(self, features: Tensor, depth: float) -> Tensor:
        """Return the new output of an MLP.

        Args:
            features: Its output, shape (B, tokens, C) or (B, C, H, W).
            depth: Its position, from 0 for the model's first MLP to 1 for the last.
        """
        return features

    def convert_layer_norm(self, norm: nn.LayerNorm) -> nn.Module:
        """Return the layer that replaces `norm`."""
        return norm
