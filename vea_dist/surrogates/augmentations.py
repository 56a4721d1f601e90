"""The paper's three model augmentations. One instance serves all layers of a variant."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vea_dist.kernels.custom_backward import CustomBackward
from vea_dist.surrogates.augmentation_base import ModelAugmentation
from vea_dist.surrogates.gradient_scaling import GradientScaling


class MultiHeadDropping(ModelAugmentation):
    """MHD: each attention head outputs zero with probability `tau`."""

    modifies_attention = True

    def get_attention_arguments(self, shape: Sequence[int], dtype: torch.dtype) -> dict[str, Any]:
        return {"head_mask": self.sampler.sample_head_mask(shape[0])}


class AttentionScoreScaling(ModelAugmentation):
    """ASS: each attention probability is multiplied by a sample of U(s - xi, s + xi)."""

    modifies_attention = True

    def get_attention_arguments(self, shape: Sequence[int], dtype: torch.dtype) -> dict[str, Any]:
        return {"score_scale": self.sampler.sample_score_scale(shape, dtype)}


class MlpFeatureMixing(ModelAugmentation):
    """MFM: each token's MLP output is interpolated with a random token's, with weight `rho`."""

    modifies_mlp = mixes_tokens = True

    @torch.compiler.disable
    def transform_mlp_output(self, features: Tensor, depth: float) -> Tensor:
        is_spatial = features.ndim == 4  # Visformer's features are (B, C, H, W)
        tokens = features.flatten(2).mT if is_spatial else features
        order, rho = self.sampler.sample_permutation(tokens.shape[1]), self.sampler.params["rho"]
        # The transpose of a permutation is its inverse, which avoids a scatter in backward.
        mixed = CustomBackward.apply(
            tokens,
            lambda x: x.lerp(x.index_select(1, order), rho),
            lambda gradient: gradient.lerp(gradient.index_select(1, order.argsort()), rho),
        )
        return mixed.mT.reshape_as(features) if is_spatial else mixed


AUGMENTATIONS: dict[str, type[ModelAugmentation]] = {
    "mhd": MultiHeadDropping,
    "ass": AttentionScoreScaling,
    "mfm": MlpFeatureMixing,
    "damping": GradientScaling,
}
