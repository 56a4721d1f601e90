"""Runs the layers before the first augmentation once for several passes on the same images."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from timm.models.visformer import Visformer
from torch import Tensor, nn
from torchvision.models import vision_transformer

from vea_dist.models.classifier import Classifier
from vea_dist.models.library_layers import is_patched
from vea_dist.surrogates.architectures import AugmentedLayer
from vea_dist.surrogates.layer_types import (
    TRANSFORMERS_DEIT,
    TRANSFORMERS_VIT,
    LayerType,
    get_entry,
)
from vea_dist.surrogates.vit_layers import STANDARD_VITS, LayerWrapper

# The paths of a network's leading layers, in order. The logits depend on the image only through
# each of them.
PREFIX_LAYERS: dict[LayerType, tuple[str, ...]] = {
    **dict.fromkeys(STANDARD_VITS, ("patch_embed",)),
    Visformer: ("stem", "patch_embed1", "stage1", "patch_embed2"),
    vision_transformer.VisionTransformer: ("conv_proj",),
    f"{TRANSFORMERS_VIT}ForImageClassification": ("vit.embeddings",),
    f"{TRANSFORMERS_DEIT}ForImageClassification": ("deit.embeddings",),
    f"{TRANSFORMERS_DEIT}ForImageClassificationWithTeacher": ("deit.embeddings",),
}


class Boundary(NamedTuple):
    """The `output` of a pass's last shared layer, and its `repetitions` for the stacked passes."""

    output: Tensor
    repetitions: Tensor


class SharedPrefix:
    """The outputs of the leading layers of one surrogate's variants.

    Attributes:
        boundary: Set by each forward pass within `reuse_outputs`, if its variant shares a layer.
    """

    def __init__(self) -> None:
        self.boundary: Boundary | None = None
        self._outputs: dict[str, Tensor] = {}
        self._image_count: int | None = None

    def wrap_layers(self, variant: Classifier) -> None:
        """Wrap the layers of `variant`, a private copy, that precede its first augmentation."""
        paths = () if is_patched(variant) else get_entry(PREFIX_LAYERS, variant.net) or ()
        layers = dict(variant.net.named_modules())
        for path in filter(layers.__contains__, paths):
            if any(isinstance(layer, AugmentedLayer) for layer in layers[path].modules()):
                break
            variant.net.set_submodule(path, _SharedLayer(layers[path], path, self))

    @contextmanager
    def reuse_outputs(self, image_count: int) -> Iterator[None]:
        """Declare that each input repeats the same `image_count` images, one or more times."""
        self._image_count = image_count
        try:
            yield
        finally:
            self.boundary, self._outputs, self._image_count = None, {}, None

    @torch.compiler.disable(recursive=False)
    def run_layer(self, layer: nn.Module, path: str, x: Tensor, **options: Any) -> Tensor:
        if self._image_count is None:
            return layer(x, **options)
        if path not in self._outputs:
            self._outputs[path] = layer(x[: self._image_count], **options)
        output = self._outputs[path]
        self.boundary = Boundary(output, torch.cat([output] * (len(x) // len(output))))
        return self.boundary.repetitions


class _SharedLayer(LayerWrapper):
    def __init__(self, layer: nn.Module, path: str, prefix: SharedPrefix) -> None:
        super().__init__(layer)
        self.path, self.prefix = path, prefix

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        return self.prefix.run_layer(self.layer, self.path, x, **options)
