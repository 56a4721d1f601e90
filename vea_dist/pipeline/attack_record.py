"""Summarises an attack's completion records for its manifest."""

from collections.abc import Sequence

import numpy as np

from vea_dist.options.attack import DEFAULT_AUGMENTATION_PARAMS
from vea_dist.pipeline.model_cache import ModelCache
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint_schemas import AttackFingerprint
from vea_dist.storage.schemas import (
    AttackRecord,
    ComputeCost,
    ShardCompletionRecord,
    ShardStats,
    SurrogateMetrics,
    TunedParameters,
)


def create_attack_record(
    fingerprint: AttackFingerprint,
    completions: Sequence[ShardCompletionRecord],
    parameters: TunedParameters | None,
    clean_location: str,
    models: ModelCache,
) -> AttackRecord:
    """Return the attack's cost, loss curves and surrogate metrics, over all of its shards."""
    names, params = fingerprint.surrogates, fingerprint.params
    is_tuned = parameters or any(
        values != DEFAULT_AUGMENTATION_PARAMS[strategy]
        for strategies in (params or {}).values()
        for strategy, values in strategies.items()
    )
    record = AttackRecord(
        clean=filesystem.make_absolute(clean_location),
        tuning="tuned" if is_tuned else "untuned" if params else "not needed",
        parameters=parameters,
        surrogates=_sum_surrogate_metrics(names, completions),
        unchanged=[name for completion in completions for name in completion.unchanged],
        qualifiers=models.list_qualifiers(names),
    )
    if stats := [done.work for done in completions if done.work and done.work.images]:
        flops = [models.count_flops(name, fingerprint.size) for name in names]
        record.cost = _compute_mean_cost(stats, flops)
        record.unconverged = sum(shard.unconverged for shard in stats)
        record.losses = _compute_mean_losses(names, stats)
    return record


def _compute_mean_cost(stats: Sequence[ShardStats], forward_flops: list[int]) -> ComputeCost:
    pass_counts = [(shard.forwards, shard.backwards) for shard in stats]
    forwards, backwards = np.average(pass_counts, axis=0, weights=[s.images for s in stats]).round(
        9
    )
    flops = (forwards + backwards) @ forward_flops
    return ComputeCost(passes=backwards.mean(), forwards=forwards.mean(), flops=flops)


def _compute_mean_losses(names: list[str], stats: Sequence[ShardStats]) -> dict[str, list[float]]:
    losses, image_counts = {}, [shard.images for shard in stats]
    for index, name in enumerate(names):
        curves = [shard.losses[index] for shard in stats]
        if curves[0] and len(set(map(len, curves))) == 1:  # a user's method may skip steps
            losses[name] = np.average(curves, axis=0, weights=image_counts).round(4).tolist()
    return losses


def _sum_surrogate_metrics(
    names: list[str], completions: Sequence[ShardCompletionRecord]
) -> dict[str, SurrogateMetrics]:
    # Format 1 has no counts, nor has a completion record that was rebuilt from its shard.
    counted = [(c.shard.count, c.work) for c in completions if c.work and c.work.correct]
    if not counted:
        return {}
    image_count = sum(count for count, _ in counted)
    totals = np.sum([(s.correct, s.attempts, s.successes) for _, s in counted], axis=0)
    return {
        name: SurrogateMetrics(
            n=image_count,
            clean_accuracy=correct / image_count,
            white_box_success=successes / attempts if attempts else None,
        )
        for name, (correct, attempts, successes) in zip(names, totals.T.tolist(), strict=True)
    }
