"""What tuning and attacking both begin with: a validated dataset, surrogates and fingerprint."""

import logging
from dataclasses import replace
from typing import Any

from vea_dist.attacks.attack import Attack
from vea_dist.data.dataset import ShardDataset
from vea_dist.errors import InputError
from vea_dist.image_size import get_height_width, normalize_size
from vea_dist.options.attack import DEFAULT_AUGMENTATION_PARAMS, AttackSettings, Params
from vea_dist.options.groups import SurrogateOptions
from vea_dist.pipeline.model_check import check_clean_accuracy
from vea_dist.pipeline.run_context import RunContext
from vea_dist.runtime.policy import has_int8
from vea_dist.storage.fingerprint_schemas import AttackFingerprint, Fingerprint
from vea_dist.storage.schemas import RunFingerprint

logger = logging.getLogger(__name__)


def open_dataset(
    data: str, options: SurrogateOptions, stored: RunFingerprint | None, context: RunContext
) -> ShardDataset:
    """Open the input. Unless `size` is set, a resumed run keeps the size in `stored`."""
    dataset = ShardDataset.open(
        data, options.image_size, options.crop, context.indexer, context.get_default_size
    )
    if stored and "size" in stored.settings and not (dataset.is_resized or options.size):
        dataset.resize_crop = replace(
            dataset.resize_crop, size=normalize_size(stored.settings["size"])
        )
    if options.ignore_labels and not dataset.is_labelled:
        raise InputError(f"ignore_labels keeps the labels for scoring, but {data} has none.")
    return dataset


def create_attack(
    options: SurrogateOptions,
    settings: AttackSettings,
    params: Params | None,
    dataset: ShardDataset,
    stored: RunFingerprint | None,
    context: RunContext,
) -> Attack:
    """Return the attack at its effective epsilon, after checking its surrogates on `dataset`.

    Under `precision="auto"`, a run keeps a `stored` precision of "32" or, if it can, "int8".
    """
    precision, device = options.precision, context.distributed.device
    resumable_precisions = ("32", "int8") if has_int8(device) else ("32",)
    if precision == "auto" and stored and stored.settings.get("precision") in resumable_precisions:
        precision = stored.settings["precision"]
    names, size = options.surrogates, dataset.resize_crop.size
    context.models.inspect(names, size)
    if (epsilon := settings.effective_epsilon) < settings.resolved_epsilon - 1e-9:
        logger.info("epsilon=%g allows %.0f/255 on 8-bit pixels.", settings.epsilon, epsilon * 255)
    attack = Attack(
        {name: context.models.load(name) for name in names},
        params=params,
        precision=precision,
        batch_size=options.batch_size,
        device=device,
        compile=options.compile,
        process_count=context.distributed.rank_info.local_world_size,
        **replace(settings, epsilon=epsilon).get_shared_values(AttackSettings),
    )
    class_count = attack.get_class_count(*get_height_width(size))
    if not options.ignore_labels:
        dataset.validate_class_count(class_count, names[0])
        check_clean_accuracy(dataset, names, [], context)
    if not dataset.is_labelled:
        logger.info("The images have no labels, so the results are model-labelled.")
    return attack


def list_ignored_settings(attack: Attack, is_finished: bool) -> set[str]:
    """Return the stored settings that may differ. Finished work opens on any kind of device."""
    return {"precision"} if is_finished and attack.is_precision_automatic else set()


def describe_inputs(
    attack: Attack, data_fields: dict[str, Any], ignore_labels: bool, context: RunContext
) -> dict[str, Any]:
    """Return the fingerprint's fields for the data, the models and the precision.

    `data_fields` is the result of `ShardDataset.compute_fingerprint`.

    Raises:
        InputError: If they differ between the ranks.
    """
    names = [surrogate.name for surrogate in attack.surrogates]
    inputs = Fingerprint(
        **data_fields,
        ignore_labels=ignore_labels,  # type: ignore[call-arg]
        surrogates=names,
        models=context.models.get_surrogate_fingerprints(names, data_fields["size"]),
        precision=attack.policy.precision,
    )
    first, *others = context.distributed.all_gather_object(inputs)
    for other in others:
        if differences := other.list_differences(first):
            raise InputError(
                f"The processes have different models or precisions: {differences[0]}."
            )
    return dict(first)


def create_attack_fingerprint(
    settings: AttackSettings,
    params: Params | None,
    inputs: dict[str, Any],
    target_class: int | None,
    image_count: int,
) -> AttackFingerprint:
    """`inputs` holds the fields of `describe_inputs` and of `Attack.describe_method`."""
    defaults = {strategy: DEFAULT_AUGMENTATION_PARAMS[strategy] for strategy in settings.strategies}
    used_params = {name: params[name] if params else defaults for name in inputs["surrogates"]}
    return AttackFingerprint(
        **settings.get_shared_values(AttackSettings) | inputs,
        params=used_params if settings.uses_params else None,  # type: ignore[arg-type]
        target_class=target_class,
        images=image_count,
    )
