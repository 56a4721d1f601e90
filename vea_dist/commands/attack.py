"""`vea attack`: clean shards to adversarial shards."""

import logging
from collections.abc import Sequence
from typing import Any

from vea_dist.attacks.registry import resolve_method
from vea_dist.distributed.trainer import run_predict_job
from vea_dist.errors import InputError
from vea_dist.options.attack import AttackSettings, validate_params
from vea_dist.options.commands import AttackOptions
from vea_dist.pipeline.attack_module import AttackModule
from vea_dist.pipeline.attack_setup import create_attack, create_attack_fingerprint, open_dataset
from vea_dist.pipeline.datamodule import ShardDataModule, hash_keys
from vea_dist.pipeline.progress_callback import ProgressCallback
from vea_dist.pipeline.run_context import RunContext
from vea_dist.pipeline.shard_writer import ShardWriter
from vea_dist.runtime.batching import get_max_batch_size
from vea_dist.storage.fingerprint import check_settings_match, read_directory_fingerprint
from vea_dist.storage.schemas import Manifest, TunedParameters
from vea_dist.tuning.journal import JournalDirectory

logger = logging.getLogger(__name__)


def attack(
    options: AttackOptions,
    context: RunContext,
    log_prefix: str = "attack",
    keys: Sequence[str] | None = None,
    allow_failures: bool = False,
    score_surrogates: bool = True,
) -> Manifest:
    """Write the shards that `options.out` lacks, and return its manifest.

    Args:
        options: The command's options.
        context: The process group and the models.
        log_prefix: The start of each logged metric's name.
        keys: The images to attack, instead of those that `options.limit` samples.
        allow_failures: Whether the caller checks how many images the attack could not change.
        score_surrogates: Whether the manifest gets the surrogates' accuracy and white-box ASR.
    """
    distributed, parameters = context.distributed, _read_parameters(options)
    if options.uses_params and not parameters:
        logger.warning("params is not set, so vea runs untuned, with the default parameters.")
    stored = distributed.run_on_rank_zero(lambda: read_directory_fingerprint(options.out))
    if stored and stored.format == 1:
        logger.warning(
            "%s is from vea-dist 0.1.0. CHANGELOG.md says when to rerun it.", options.out
        )
    context.models.validate(options.surrogates)
    dataset = open_dataset(options.data, options, stored, context)
    settings = AttackSettings(**options.get_shared_values(AttackSettings))
    params = parameters.params if parameters else None

    progress = ProgressCallback(f"attack {options.method_name}")
    module = AttackModule(
        create_attack(options, settings, params, dataset, stored, context),
        options.target_class,
        options.ignore_labels,
        log_prefix,
        progress.advance,
        score_surrogates,
    )
    # One batch per shard: an interruption loses little, and every device has shards to write.
    default_shard_size = max(get_max_batch_size(distributed.device), options.batch_size or 1)
    shard_size = options.shard_size or default_shard_size
    datamodule = ShardDataModule(dataset, shard_size, options.limit, keys)
    seconds = None
    if options.params:
        seconds = JournalDirectory(options.params).sum_seconds(len(options.surrogates))
    writer = ShardWriter(options.out, parameters, seconds, context, allow_failures)
    callbacks = progress, writer, context.create_index_callback()
    run_predict_job(module, datamodule, callbacks, distributed, context.logger)
    return writer.manifest


def check_stored_attack(
    options: AttackOptions, context: RunContext, keys: Sequence[str] | None
) -> None:
    """Raise `InputError` unless `options.out` holds this attack.

    Only the user's own surrogates are loaded, since a published model does not change.
    """
    if (stored := read_directory_fingerprint(options.out)) is None:
        raise InputError(f"{options.out} does not exist. Add attack to stages.")
    dataset = open_dataset(options.data, options, stored, context)
    user_models = [name for name in options.surrogates if name in options.models]
    entries = ShardDataModule(dataset, limit=options.limit, keys=keys).entries
    inputs: dict[str, Any] = dataset.compute_fingerprint(entries, stored) | {
        "ignore_labels": options.ignore_labels,
        "surrogates": options.surrogates,
        "models": stored.settings.get("models", {})
        | context.models.get_surrogate_fingerprints(user_models, dataset.resize_crop.size),
        "precision": options.precision,
        "subset": hash_keys(keys),
    }
    inputs |= resolve_method(options).description
    parameters = _read_parameters(options)
    params = parameters.params if parameters else None
    requested = create_attack_fingerprint(
        options, params, inputs, options.target_class, len(entries)
    )
    ignored = options.unused_options | ({"precision"} if options.precision == "auto" else set())
    stored_version = stored.settings.get("method_version", 1)
    if options.is_builtin_method and stored_version < requested.method_version:
        ignored |= {"method_version", "passes"}  # whose default depends on the version
    check_settings_match(stored.settings, requested, options.out, ignored)


def _read_parameters(options: AttackOptions) -> TunedParameters | None:
    if options.params is None:
        return None
    parameters = TunedParameters.read(options.params)
    validate_params(parameters.params, options.surrogates, options)
    return parameters
