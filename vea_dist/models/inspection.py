"""The properties of a model that a run records: class count, group, weight hash and FLOPs."""

import hashlib
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vea_dist.errors import InputError
from vea_dist.image_size import Size, get_height_width
from vea_dist.models.classifier import Classifier, evaluation_mode
from vea_dist.models.library_layers import uses_only_library_layers
from vea_dist.models.probing import compute_signature, create_probe_images, probe_model
from vea_dist.options.model import ModelSpec
from vea_dist.runtime.policy import ExecutionPolicy

# The attributes that identify an attention layer, in timm and torch, and in transformers.
HEAD_ATTRIBUTES = ("num_heads", "num_attention_heads")


@dataclass(frozen=True)
class ModelInfo:
    """The result of `inspect_model`.

    Attributes:
        class_count: The number of classes, after `class_offset`.
        group: "vit" or "cnn", the group that the model is averaged in.
        is_randomized: Whether the model uses a global random number generator.
        signature: Projections of the probe logits. None if they vary despite seeding, or
            do not depend on the probe image.
    """

    class_count: int
    group: str
    is_randomized: bool
    signature: list[float] | None


def inspect_model(model: Classifier, spec: ModelSpec, size: Size) -> ModelInfo:
    """Run `model` on probe images of `size` pixels, and check it against `spec`."""
    images = create_probe_images(*get_height_width(size))
    with ExecutionPolicy(model.mean.device, "32").deterministic_context():
        probe = probe_model(model, images)
        repeated = probe if uses_only_library_layers(model) else probe_model(model, images)
    class_count = probe.logits.shape[1]
    if spec.classes not in (None, returned := class_count + spec.class_offset):
        raise InputError(f"{model.name} returns {returned} logits, but classes is {spec.classes}.")
    signature = compute_signature(probe.logits)
    is_informative = probe.has_same_logits(repeated) and probe.logits.diff(dim=0).any().item()
    has_heads = any(hasattr(layer, name) for layer in model.modules() for name in HEAD_ATTRIBUTES)
    group = spec.group or ("vit" if has_heads else "cnn")
    return ModelInfo(class_count, group, probe.is_randomized, signature if is_informative else None)


def hash_weights(model: Classifier) -> str:
    """Return the SHA-256 of the network's parameters and buffers."""
    checksum = hashlib.sha256()
    for tensor in model.net.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
            checksum.update(dense.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def is_quantized(model: Classifier) -> bool:
    """Return whether the model has torch's quantised layers, which run on a CPU alone."""
    return any(".quantized" in type(layer).__module__ for layer in model.modules())


def count_flops(model: Classifier, size: Size) -> int:
    """Return the FLOPs of a forward pass on one image of `size` pixels.

    The gradient with respect to the image costs about as many.
    """
    image = torch.zeros(1, 3, *get_height_width(size), device=model.mean.device)
    # The counter does not count fused attention, so both of torch's fused paths are disabled.
    # Under no_grad, it fails on views of parameters that require gradients.
    with torch.enable_grad(), evaluation_mode(model), sdpa_kernel(SDPBackend.MATH):
        was_enabled = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with FlopCounterMode(display=False) as counter:
                model(image)
        finally:
            torch.backends.mha.set_fastpath_enabled(was_enabled)
    return counter.get_total_flops()
