"""Checks models on clean images, before any work is spent on them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cache

import torch
from torch import Tensor

from vea_dist.attacks.attack import predict_by_mean_probability
from vea_dist.data.dataset import ShardDataset
from vea_dist.errors import InputError, make_class_count_error
from vea_dist.evaluation.accuracy_check import (
    MIN_SAMPLE_COUNT,
    diagnose_low_accuracy,
    is_clearly_above_chance,
)
from vea_dist.models.targets import Target, predict_classes
from vea_dist.options.groups import SurrogateOptions
from vea_dist.pipeline.datamodule import read_batches
from vea_dist.pipeline.run_context import RunContext
from vea_dist.storage.json_document import hash_json

# A model is run on further batches only while the result is inconclusive.
BATCH_SIZE, MAX_SAMPLE_COUNT = 8, 256


def check_models(
    dataset: ShardDataset, options: SurrogateOptions, targets: Sequence[str], context: RunContext
) -> None:
    """Raise `InputError` unless the surrogates, the targets and the labels fit each other."""
    models, size = context.models, dataset.resize_crop.size
    target_models = models.get_base_model_names(targets)
    class_count = models.get_class_count(target_models, size)
    surrogates = [] if options.ignore_labels else options.surrogates
    for name, info in models.inspect(surrogates, size).items():
        if info.class_count != class_count:
            raise make_class_count_error(name, info.class_count, "The targets", class_count)
    dataset.validate_class_count(class_count, target_models[0])
    check_clean_accuracy(dataset, surrogates, targets, context)


def check_clean_accuracy(
    dataset: ShardDataset, surrogates: Sequence[str], targets: Sequence[str], context: RunContext
) -> None:
    """Raise `InputError` if a surrogate or a target is near chance on a sample of `dataset`.

    Images without labels are labelled by the surrogates' prediction.
    """
    models, dataset_hash = (
        context.models,
        hash_json([dataset.location, asdict(dataset.resize_crop)]),
    )
    roles = dict.fromkeys(targets, "Target") | dict.fromkeys(surrogates, "Surrogate")
    pending = {
        name: role
        for name, role in roles.items()
        if models.get_spec(name).pretrained and (name, dataset_hash) not in context.checked_models
    }
    if pending and not models.options.allow_chance and len(dataset.entries) >= MIN_SAMPLE_COUNT:
        loaded = models.create_targets(roles, dataset.resize_crop.size, context.distributed.device)
        context.distributed.run_on_rank_zero(
            lambda: _check_sample(dataset, loaded, pending, surrogates)
        )
        context.checked_models.update((name, dataset_hash) for name in pending)


def _check_sample(
    dataset: ShardDataset,
    models: Mapping[str, Target],
    roles: Mapping[str, str],
    surrogates: Iterable[str],
) -> None:
    (sample,) = read_batches(dataset, {0: dataset.sample_entries(MAX_SAMPLE_COUNT, "check")})
    keys, sample_labels = sample.keys, torch.tensor(sample.labels)
    order = torch.randperm(len(keys), generator=torch.Generator().manual_seed(0))
    batches = order.split(BATCH_SIZE)  # shuffled, since the images may be sorted by class

    @cache
    def compute_logits(name: str, batch_index: int) -> Tensor:
        rows = batches[batch_index]
        return models[name].compute_logits(
            sample.pixels[rows], [keys[row] for row in rows], "check"
        )

    def get_labels(batch_index: int) -> Tensor:
        if dataset.is_labelled:
            return sample_labels[batches[batch_index]]
        return predict_by_mean_probability([compute_logits(s, batch_index) for s in surrogates])

    for name, role in roles.items():
        labels: list[int] = []
        predictions: list[int] = []
        for batch_index in range(len(batches)):
            logits = compute_logits(name, batch_index)
            labels += get_labels(batch_index).tolist()
            predictions += predict_classes(logits).tolist()
            if is_clearly_above_chance(labels, predictions, logits.shape[1]):
                break
        if problem := diagnose_low_accuracy(labels, predictions, logits.shape[1]):
            raise InputError(f"{role} {name} {problem}")
