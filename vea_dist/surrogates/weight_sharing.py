"""Copies of a model that share frozen weights."""

import copy
from collections import OrderedDict
from itertools import chain
from typing import Any

import torch
from timm.models.visformer import Visformer
from torch import Tensor, nn
from torchvision.models import vision_transformer

from vea_dist.kernels.linear import LinearPatchEmbed
from vea_dist.models.classifier import Classifier, set_evaluation_mode
from vea_dist.models.library_layers import uses_only_library_layers
from vea_dist.runtime.policy import ExecutionPolicy
from vea_dist.surrogates.layer_types import TRANSFORMERS_DEIT, TRANSFORMERS_VIT, has_type
from vea_dist.surrogates.vit_layers import STANDARD_VITS

# The modules that hold class tokens and position embeddings, which set the residual stream's type.
EMBEDDING_TYPES = (
    *STANDARD_VITS,
    Visformer,
    vision_transformer.VisionTransformer,
    vision_transformer.Encoder,
    f"{TRANSFORMERS_VIT}Embeddings",
    f"{TRANSFORMERS_DEIT}Embeddings",
)


class SharedWeightCopier:
    """Creates copies of `model` that share one set of frozen weights.

    Args:
        model: The model to copy. It is not modified.
        policy: Determines the device, types and memory layouts of the weights.
    """

    def __init__(self, model: Classifier, policy: ExecutionPolicy) -> None:
        self.model = model
        attributes = [value for module in model.modules() for value in vars(module).values()]
        # Each module has a dozen empty hook dictionaries, which would dominate `deepcopy`'s time.
        self.empty_dict_ids = [
            id(value) for value in attributes if type(value) is OrderedDict and not value
        ]
        unregistered = [value for value in attributes if isinstance(value, Tensor)]
        self.weights = _freeze_tensors(model, unregistered, policy)

    def create_copy(self) -> Classifier:
        """Return a copy in evaluation mode, with its own modules and hooks."""
        memo: dict[int, object] = self.weights | {
            dict_id: OrderedDict() for dict_id in self.empty_dict_ids
        }
        return set_evaluation_mode(copy.deepcopy(self.model, memo))


def compute_weight_checksum(model: Classifier) -> bytes:
    """Return each weight's sum. Unlike a version counter, it shows a write through `.data`."""
    tensors = chain(model.parameters(), model.buffers())
    sums = [t.detach().sum(dtype=torch.float32) for t in tensors if t.is_floating_point()]
    return torch.stack([total.to(model.mean.device) for total in sums]).cpu().numpy().tobytes()


def _freeze_tensors(
    model: nn.Module, unregistered: list[Tensor], policy: ExecutionPolicy
) -> dict[int, Any]:
    """Return a `deepcopy` memo of frozen tensors, which share storage unless they are converted."""
    dtypes = {
        id(tensor): dtype
        for module in model.modules()
        for name, tensor in module.named_parameters(recurse=False)
        if (dtype := _get_parameter_dtype(module, name, policy))
    }
    # A convolution's output takes its kernel's layout, on which a user's `view` could fail.
    channels_last_ids = (
        _find_convolution_weights(model)
        if policy.use_channels_last and uses_only_library_layers(model)
        else set()
    )
    memo = {}
    for tensor in chain(model.parameters(), model.buffers(), unregistered):
        dtype = dtypes.get(id(tensor), policy.dtype)
        frozen = tensor.detach().to(
            policy.device,
            dtype if tensor.is_floating_point() else tensor.dtype,
            copy=tensor.is_inference(),  # autograd cannot save inference tensors
            memory_format=torch.channels_last
            if id(tensor) in channels_last_ids
            else torch.preserve_format,
        )
        is_parameter = isinstance(tensor, nn.Parameter)
        memo[id(tensor)] = nn.Parameter(frozen, requires_grad=False) if is_parameter else frozen
    return memo


def _get_parameter_dtype(
    module: nn.Module, parameter: str, policy: ExecutionPolicy
) -> torch.dtype | None:
    if type(module) in (nn.Linear, nn.Conv2d) and parameter in ("weight", "bias"):
        return policy.matmul_dtype
    return policy.matmul_dtype if has_type(module, EMBEDDING_TYPES) else None


def _find_convolution_weights(model: nn.Module) -> set[int]:
    return {
        id(weight)
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d) and not LinearPatchEmbed.supports_layer(layer)
        for weight in layer.parameters(recurse=False)
        if weight.ndim == 4
    }
