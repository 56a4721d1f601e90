"""The summed loss and gradient of several passes through one surrogate, without repeated work."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from itertools import batched
from operator import add

import torch
from torch import Tensor

from vea_dist.attacks.ensemble import Ensemble
from vea_dist.attacks.scaled_gradient import ScaledGradient


def sum_passes(
    ensemble: Ensemble, index: int, images: Tensor, augmentations: Sequence[str | None]
) -> tuple[Tensor, ScaledGradient]:
    """Return the logarithm of the summed losses, shape (B,), and their gradient, (B, 3, H, W).

    Each pass is backpropagated at once, to free its activations, but only to its source: the
    output of the layers that it shares with the others, or else its input.

    Args:
        ensemble: The surrogates.
        index: The surrogate's index.
        images: Shape (B, 3, H, W).
        augmentations: The augmentation of each pass.
    """
    surrogate, log_losses = ensemble.surrogates[index], []
    sums: dict[Tensor, ScaledGradient] = {}  # by source
    is_shared = not (ensemble.uses_input_diversity or surrogate.is_randomized)
    with surrogate.prefix.reuse_outputs(len(images)) if is_shared else nullcontext():
        for augmentation, sources in _group_passes(ensemble, index, images, augmentations):
            stacked, surrogate.prefix.boundary = torch.cat(sources), None
            logits = ensemble.forward_stacked(index, stacked, augmentation)
            log_losses.append(ensemble.criterion.compute_log_loss(logits.detach()))
            if boundary := surrogate.prefix.boundary:
                sources, stacked = (boundary.output,) * len(sources), boundary.repetitions
            gradients = ensemble.backpropagate_loss(logits, stacked).split(len(images))
            for source, gradient in zip(sources, gradients, strict=True):
                sums[source] = sums[source] + gradient if source in sums else gradient
    image_gradients = (gradient.backpropagate(source, images) for source, gradient in sums.items())
    return torch.cat(log_losses).logsumexp(0), reduce(add, image_gradients)


def _group_passes(
    ensemble: Ensemble, index: int, images: Tensor, augmentations: Sequence[str | None]
) -> Iterator[tuple[str | None, tuple[Tensor, ...]]]:
    """Yield an augmentation with the inputs of as many of its passes as fit in one batch."""
    inputs = defaultdict(list)
    for augmentation in augmentations:
        inputs[augmentation].append(ensemble.apply_input_diversity(index, images))
    max_pass_count = max(1, ensemble.max_batch_size // len(images))
    if not ensemble.surrogates[index].has_only_library_layers:  # other layers may reorder the rows
        max_pass_count = 1
    for augmentation, batches in inputs.items():
        for group in batched(batches, max_pass_count):
            yield augmentation, group
