"""Changes to the backward pass alone: of attention, MLPs and LayerNorm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vea_dist.kernels.custom_backward import CustomBackward, scale_gradient
from vea_dist.surrogates.augmentation_base import ModelAugmentation
from vea_dist.surrogates.vit_layers import LayerWrapper


class DetachedStdLayerNorm(LayerWrapper):
    """A LayerNorm whose backward pass treats each token's standard deviation as a constant."""

    def forward(self, x: Tensor) -> Tensor:
        norm, shape = self.layer, self.layer.normalized_shape
        output, _, inverse_std = torch.native_layer_norm(
            x.detach(), shape, norm.weight, norm.bias, norm.eps
        )

        def backward(gradient: Tensor) -> Tensor:
            # With an input equal to its mean, torch's kernel omits the standard deviation's term.
            inputs, mean = torch.zeros_like(gradient), torch.zeros_like(inverse_std)
            return torch.ops.aten.native_layer_norm_backward(
                gradient, inputs, shape, mean, inverse_std, norm.weight, None, [True, False, False]
            )[0]

        return CustomBackward.apply(x, lambda _: output, backward)


class GradientScaling(ModelAugmentation):
    """For vea-plus: scales gradients, and leaves the logits unchanged.

    The parameter `scores` multiplies the gradient through the attention probabilities, and `mlp`
    the gradient through the first MLP, falling linearly by `mlp_decay` to the last. Each
    LayerNorm's standard deviation is detached. For a model without attention, `cnn_gradients` uses
    the parameters `residual` and `relu`.
    """

    modifies_attention = modifies_mlp = is_optional = True

    def get_attention_arguments(self, shape: Sequence[int], dtype: torch.dtype) -> dict[str, Any]:
        return {"gradient_scale": self.sampler.params["scores"]}

    def transform_mlp_output(self, features: Tensor, depth: float) -> Tensor:
        params = self.sampler.params
        return scale_gradient(features, params["mlp"] - depth * params.get("mlp_decay", 0))

    def convert_layer_norm(self, norm: nn.LayerNorm) -> nn.Module:
        is_supported = norm.elementwise_affine and len(norm.normalized_shape) == 1
        return DetachedStdLayerNorm(norm) if is_supported else norm
