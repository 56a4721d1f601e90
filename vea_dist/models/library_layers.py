"""Detects user code in a model: custom layers, hooks and patched methods."""

from operator import attrgetter

from torch import nn
from torch.nn.utils import parametrize

from vea_dist.models.classifier import Classifier

LIBRARIES = ("timm.", "torchvision.", "transformers.", "torch.nn.")


def has_hooks(model: nn.Module) -> bool:
    """Return whether any layer of `model` has a forward or backward hook."""
    # torch has no public API for this. tests/unit/surrogates/test_converters.py covers it.
    get_hooks = attrgetter(
        "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    )
    return any(any(get_hooks(module)) for module in model.modules())


def is_patched(model: nn.Module) -> bool:
    """Return whether any layer has hooks, or an instance attribute that replaces a method."""
    return has_hooks(model) or any(
        callable(value) and callable(getattr(type(layer), name, None))
        for layer in model.modules()
        for name, value in vars(layer).items()
    )


def uses_only_library_layers(model: nn.Module) -> bool:
    """Return whether `model` consists of unpatched layers from `LIBRARIES`."""
    types = map(parametrize.type_before_parametrizations, model.modules())
    is_library = all(cls is Classifier or cls.__module__.startswith(LIBRARIES) for cls in types)
    return is_library and not is_patched(model)
