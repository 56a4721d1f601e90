"""A target model, which runs unmodified."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vea_dist import rng
from vea_dist.models.classifier import Classifier, evaluation_mode
from vea_dist.models.defences import TargetSpec
from vea_dist.runtime.policy import ExecutionPolicy

NO_CLASS = -1  # the prediction for an image whose logits contain NaN


@dataclass(frozen=True)
class Target:
    """A model with its input defences. It is never copied or rewritten.

    Attributes:
        model: The classifier.
        defences: Applied to the images before `model`.
        is_randomized: Whether `model` uses a global generator, and so is seeded for each image.
    """

    model: Classifier
    defences: TargetSpec
    is_randomized: bool

    def compute_logits(self, pixels: Tensor, keys: Sequence[str], *rng_key: rng.Key) -> Tensor:
        """Return float32 logits, shape (B, classes).

        Args:
            pixels: uint8 images, shape (B, 3, H, W).
            keys: One for each image. With `rng_key`, it seeds a randomised model for that image.
            *rng_key: The part of the random key that all images share.
        """
        device = self.model.mean.device
        batch_size = 1 if self.is_randomized else len(pixels)
        logits = []
        with (
            ExecutionPolicy(device, "32").deterministic_context(),
            torch.no_grad(),
            evaluation_mode(self.model),
        ):
            for batch, key in zip(pixels.split(batch_size), keys[::batch_size], strict=True):
                with rng.seed_global_generators(device, *rng_key, key):
                    logits.append(self.model(self.defences(batch / 255)).float())
        return torch.cat(logits)


def predict_classes(logits: Tensor) -> Tensor:
    """Return each row's argmax, or `NO_CLASS` where it contains NaN."""
    return logits.argmax(1).masked_fill(logits.isnan().any(1), NO_CLASS)
