"""The surrogates' logits and gradients, for the authors of methods."""

import copy
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from vea_dist import rng
from vea_dist.attacks.constraints import NormConstraint
from vea_dist.attacks.criterion import Criterion
from vea_dist.attacks.scaled_gradient import ScaledGradient
from vea_dist.attacks.stats import AttackStats
from vea_dist.attacks.transforms import resize_and_pad
from vea_dist.options.attack import AttackSettings, Params
from vea_dist.surrogates.sampling import PassSampler
from vea_dist.surrogates.surrogate import Surrogate


class Ensemble:
    """The K surrogates, for one batch of B images. It counts every pass.

    `images` always has the shape (B, 3, H, W), and `index` is one of `indices`.

    Args:
        surrogates: The verified surrogates.
        criterion: The loss, with the batch's labels.
        keys: One identifier for each image, which seeds its random sampling.
        settings: The attack's settings.
        constraint: The norm constraint.
        params: The parameters of each surrogate's augmentations.
        max_batch_size: The most rows that stacked passes may have together.
    """

    def __init__(
        self,
        surrogates: Sequence[Surrogate],
        criterion: Criterion,
        keys: Sequence[str],
        settings: AttackSettings,
        constraint: NormConstraint,
        params: Params,
        max_batch_size: int = 1,
    ) -> None:
        self.max_batch_size = max_batch_size
        self.surrogates, self.criterion, self.keys = surrogates, criterion, keys
        self.settings, self.constraint, self.params = settings, constraint, params
        self.stats = AttackStats(image_count=len(keys))
        self.indices = range(len(surrogates))
        self.uses_input_diversity = settings.has_base("di")
        self.has_finite_gradients = torch.ones_like(criterion.classes, dtype=torch.bool)
        self.start_step(0)

    def start_step(self, step: int) -> None:
        self.step = step
        self._key_counts: Counter[tuple[rng.Key, ...]] = Counter()

    def next_rng_key(self, *purpose: rng.Key) -> tuple[rng.Key, ...]:
        """Return a new random key, which depends on the seed, the step and `purpose` alone."""
        self._key_counts[purpose] += 1
        return (self.settings.seed, self.step, *purpose, self._key_counts[purpose])

    def create_image_rngs(self, *purpose: rng.Key) -> list[random.Random]:
        """Return a new generator for each image, independent of the rest of the batch."""
        key = self.next_rng_key(*purpose)
        return [rng.create_python_rng(*key, image_key) for image_key in self.keys]

    def sample_uniform(self, images: Tensor, *purpose: rng.Key) -> Tensor:
        """Return noise in [-1, 1) with the shape of `images`, the same on every device."""
        key, cpu = self.next_rng_key(*purpose), torch.device("cpu")
        shape = (1, *images.shape[2:]) if self.constraint.is_grey else images.shape[1:]
        generators = (rng.create_torch_generator(cpu, *key, image_key) for image_key in self.keys)
        noise = torch.stack([torch.rand(shape, generator=generator) for generator in generators])
        return (2 * noise - 1).to(images).expand_as(images)

    def select_rows(self, rows: Tensor) -> Self:
        """Return the ensemble for the images at the indices `rows`. It shares the statistics."""
        selection = copy.copy(self)
        selection.criterion = replace(self.criterion, classes=self.criterion.classes[rows])
        selection.keys = [self.keys[row] for row in rows.tolist()]
        selection.has_finite_gradients = self.has_finite_gradients[rows]
        return selection

    def forward(self, index: int, images: Tensor, augmentation: str | None = None) -> Tensor:
        """Return one surrogate's logits without input diversity, shape (B, classes)."""
        surrogate = self.surrogates[index]
        values = {} if augmentation is None else self.params[surrogate.name][augmentation]
        key = self.next_rng_key(index, augmentation or "plain")
        logits = surrogate.forward_augmented(
            images, augmentation, values, *key, image_keys=self.keys
        )
        return self._record_pass(index, logits)

    def forward_stacked(self, index: int, images: Tensor, augmentation: str | None) -> Tensor:
        """Like P calls of `forward`, from shape (P * B, 3, H, W) to shape (P, B, classes)."""
        surrogate, pass_count = self.surrogates[index], len(images) // len(self.keys)
        if augmentation is None or surrogate.is_randomized:
            batches = images.chunk(pass_count)
            return torch.stack([self.forward(index, batch, augmentation) for batch in batches])
        values = self.params[surrogate.name][augmentation]
        samplers = [
            PassSampler(values, images.device, *self.next_rng_key(index, augmentation))
            for _ in range(pass_count)
        ]
        logits = surrogate.forward_with_samplers(images, augmentation, *samplers)
        return torch.stack([self._record_pass(index, rows) for rows in logits.chunk(pass_count)])

    def _record_pass(self, index: int, logits: Tensor) -> Tensor:
        self.stats.record_pass(index, logits)
        losses = self.criterion.compute_log_loss(logits.detach()).exp()
        self.stats.record_losses(index, self.step, losses)
        return logits

    def apply_input_diversity(self, index: int, images: Tensor) -> Tensor:
        """Return the input of one surrogate's next pass: `images`, unless the base has `di`."""
        if not self.uses_input_diversity:
            return images
        return resize_and_pad(images, self.create_image_rngs(index, "di"))

    def compute_logits(self, index: int, images: Tensor, augmentation: str | None = None) -> Tensor:
        """Return one surrogate's logits, with input diversity if the base has it, (B, classes)."""
        return self.forward(index, self.apply_input_diversity(index, images), augmentation)

    def compute_all_logits(self, images: Tensor) -> Tensor:
        """Return every surrogate's logits, shape (K, B, classes)."""
        return torch.stack([self.compute_logits(index, images) for index in self.indices])

    def backpropagate_loss(
        self, logits: Tensor, images: Tensor, retain_graph: bool = False
    ) -> ScaledGradient:
        """Return the gradient of the cross-entropy of `logits`, negated for a targeted attack."""
        log_odds = self.criterion.compute_log_odds(logits)
        objective = self.criterion.sign * log_odds.sum()
        (values,) = torch.autograd.grad(objective, images, retain_graph=retain_graph)
        gradient = ScaledGradient.from_log_factor(values, F.logsigmoid(log_odds.detach()).flatten())
        sums = gradient.values.flatten(1).sum(1)
        self.has_finite_gradients &= sums.view(-1, len(self.keys)).isfinite().all(0)
        return gradient

    def compute_scaled_gradient(self, index: int, images: Tensor) -> ScaledGradient:
        """Like `compute_gradient`, but in a form whose sums are exact at any logit margin."""
        return self.backpropagate_loss(self.compute_logits(index, images), images)

    def compute_gradient(self, index: int, images: Tensor) -> Tensor:
        """Return the gradient of one surrogate's attack objective, shape (B, 3, H, W).

        The objective is the cross-entropy, negated for a targeted attack. Above a logit margin
        of 15, an image's gradient is scaled up so that it does not underflow.
        """
        return self.compute_scaled_gradient(index, images).values
