"""Changes to the backward pass of convolutional networks (CNNs). The logits are unchanged."""

from collections.abc import Callable

import torch
from timm.models import convnext, regnet, resnet, resnetv2
from torch import Tensor, nn
from torchvision import models

from vea_dist.kernels.custom_backward import CustomBackward, scale_gradient
from vea_dist.models.library_layers import is_patched
from vea_dist.surrogates.layer_types import TRANSFORMERS_RESNET, LayerType, get_entry
from vea_dist.surrogates.vit_layers import LayerWrapper

# The attribute that holds the first layer of each block's residual branch.
RESIDUAL_BRANCHES: dict[LayerType, str] = {
    **dict.fromkeys((resnet.BasicBlock, resnet.Bottleneck, regnet.Bottleneck), "conv1"),
    **dict.fromkeys((resnetv2.PreActBottleneck, resnetv2.Bottleneck), "conv1"),
    **dict.fromkeys((models.resnet.BasicBlock, models.resnet.Bottleneck), "conv1"),
    convnext.ConvNeXtBlock: "conv_dw",
    models.convnext.CNBlock: "block",
    models.regnet.ResBottleneckBlock: "f",
    f"{TRANSFORMERS_RESNET}BasicLayer": "layer",
    f"{TRANSFORMERS_RESNET}BottleNeckLayer": "layer",
}


class _ScaledBranch(LayerWrapper):
    """Scales the gradient through a residual branch (Wu et al., 2020)."""

    def __init__(self, layer: nn.Module, get_factor: Callable[[], float]) -> None:
        super().__init__(layer)
        self.get_factor = get_factor

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(scale_gradient(x, self.get_factor()))


class _SmoothGradientReLU(nn.Module):
    """A ReLU whose derivative is a sigmoid (Zhang et al., 2021), scaled to each image's inputs."""

    def __init__(self, get_width: Callable[[], float]) -> None:
        super().__init__()
        self.get_width = get_width

    def forward(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return x.relu()
        inputs = x.detach()
        norm = torch.linalg.vector_norm(inputs, dim=list(range(1, x.ndim)), keepdim=True)
        width = (self.get_width() * norm / inputs[0].numel() ** 0.5).clamp_min(1e-12)
        slope = (inputs / width).sigmoid_()
        return CustomBackward.apply(x, torch.relu, slope.mul)


def inject_cnn_gradients(model: nn.Module, get_parameter: Callable[[str], float]) -> set[str]:
    """Change the backward pass of a private copy of a surrogate, in place.

    Args:
        model: The copy. Only blocks of `RESIDUAL_BRANCHES` change, and the ReLUs of a model that
            has such blocks.
        get_parameter: Returns the current pass's value of "residual" or "relu".

    Returns:
        The names of the parameters that apply.
    """
    applied: set[str] = set()
    for block in list(model.modules()):
        if (name := get_entry(RESIDUAL_BRANCHES, block)) and not is_patched(block):
            branch = _ScaledBranch(getattr(block, name), lambda: get_parameter("residual"))
            setattr(block, name, branch)
            applied.add("residual")
    for parent in list(model.modules()) if applied else ():
        for name, layer in parent.named_children():
            if type(layer) is nn.ReLU and not is_patched(layer):
                setattr(parent, name, _SmoothGradientReLU(lambda: get_parameter("relu")))
                applied.add("relu")
    return applied
