"""Runs the Lightning job that predicts a dataset's classes with several models."""

from collections.abc import Sequence

from vea_dist.data.dataset import ShardDataset
from vea_dist.data.images import count_tolerated_failures
from vea_dist.distributed.trainer import run_predict_job
from vea_dist.errors import InputError
from vea_dist.models.targets import NO_CLASS
from vea_dist.pipeline.datamodule import ShardDataModule
from vea_dist.pipeline.evaluation_module import (
    DatasetPredictions,
    EvaluationModule,
    PredictionWriter,
)
from vea_dist.pipeline.progress_callback import ProgressCallback
from vea_dist.pipeline.run_context import RunContext
from vea_dist.runtime.batching import get_max_batch_size
from vea_dist.storage.fingerprint_schemas import EvaluationFingerprint
from vea_dist.storage.json_document import hash_json

BATCHES_PER_CHUNK = 4


def predict_with_models(
    dataset: ShardDataset,
    keys: Sequence[str],
    names: Sequence[str],
    seed: int,
    chunk_directory: str,
    batch_size: int | None,
    context: RunContext,
) -> dict[str, list[int]]:
    """Like `predict_dataset`, for the models `names`. The chunks stay, for later runs to reuse."""
    models = context.models.get_base_model_names(names)
    fingerprint = EvaluationFingerprint(
        data=hash_json(dataset.compute_fingerprint(dataset.select_entries(keys))),
        clean="",
        targets=sorted(names),
        models=context.models.get_fingerprints(models, dataset.resize_crop.size),
        seed=seed,
    )
    split = "adversarial" if dataset.attack_settings else "clean"
    arguments = split, fingerprint, chunk_directory, batch_size, context
    return predict_dataset(dataset, keys, *arguments).classes


def predict_dataset(
    dataset: ShardDataset,
    keys: Sequence[str],
    split: str,
    fingerprint: EvaluationFingerprint,
    chunk_directory: str,
    batch_size: int | None,
    context: RunContext,
) -> DatasetPredictions:
    """Return the predictions of `fingerprint.targets`, in the order of the sorted `keys`.

    Args:
        dataset: The images.
        keys: The images to predict.
        split: "clean" or "adversarial".
        fingerprint: Identifies the predictions in `chunk_directory` that can be reused.
        chunk_directory: Where finished batches are stored, so that the job resumes.
        batch_size: Images per forward pass, or None for the device's default.
        context: The process group and the models.
    """
    distributed, size = context.distributed, dataset.resize_crop.size
    targets = context.models.create_targets(fingerprint.targets, size, distributed.device)
    batch_size = batch_size or get_max_batch_size(distributed.device)
    progress = ProgressCallback(f"evaluate {split}")
    module = EvaluationModule(targets, batch_size, fingerprint.seed or 0, split, progress.advance)
    datamodule = ShardDataModule(dataset, batch_size * BATCHES_PER_CHUNK, keys=keys)
    writer = PredictionWriter(chunk_directory, split, fingerprint, distributed, dataset.is_resized)
    run_predict_job(module, datamodule, [progress, writer], distributed, context.logger)
    predictions = writer.gather_predictions(keys)
    for target, classes in predictions.classes.items():
        if (count := classes.count(NO_CLASS)) > count_tolerated_failures(len(dataset.entries)):
            raise InputError(f"{target} returned NaN logits for {count} of {len(keys)} images.")
    return predictions
