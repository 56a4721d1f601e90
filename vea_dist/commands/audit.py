"""`vea audit`: from a model to its robust accuracy, with controls, a gate and a report."""

import datetime
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from vea_dist.commands.audit_attacks import AuditAttacks, Misclassification
from vea_dist.commands.cleanup import discard_new_shards_on_error
from vea_dist.commands.prepare import prepare
from vea_dist.data.class_index import load_imagenet_class_names
from vea_dist.data.dataset import ShardDataset
from vea_dist.data.images import Pixels
from vea_dist.errors import InputError, redact
from vea_dist.evaluation.audit_checks import decide_gate, list_warnings
from vea_dist.models.targets import NO_CLASS
from vea_dist.options.commands import DEFAULT_SURROGATES, AuditOptions
from vea_dist.options.experiment import get_clean_location, plan_preparation
from vea_dist.options.loader import format_command
from vea_dist.pipeline.attack_setup import open_dataset
from vea_dist.pipeline.image_selection import select_correct_images
from vea_dist.pipeline.model_check import check_models
from vea_dist.pipeline.run_context import RunContext
from vea_dist.pipeline.time_estimate import log_audit_estimate
from vea_dist.progress import output_logger
from vea_dist.report.audit_console import format_audit
from vea_dist.report.audit_report import MAX_EXAMPLES_PER_TARGET, AuditExample, render_audit_report
from vea_dist.report.output_files import PAGE_NAME, check_report_directory, get_report_files
from vea_dist.storage import filesystem
from vea_dist.storage.audit_schemas import AUDIT_FILE, AuditResults, TargetAudit
from vea_dist.storage.schemas import NOT_REPEATABLE, get_versions

logger = logging.getLogger(__name__)

IMAGENET_CLASS_COUNT = 1000


def audit(options: AuditOptions, context: RunContext) -> AuditResults:
    """Run the missing attacks, and write `audit.json` and the report."""
    distributed, models = context.distributed, context.models
    models.validate([*options.surrogates, *options.targets])
    context = replace(context, size_models=options.targets)
    distributed.run_on_rank_zero(partial(_check_output, options.out))
    preparations = [plan_preparation(options, options.source)] if options.source else []
    with discard_new_shards_on_error(preparations, distributed):
        for preparation in preparations:
            distributed.run_on_rank_zero(partial(prepare, preparation, context.get_default_size))
        dataset = open_dataset(get_clean_location(options), options, None, context)
        class_names = _resolve_class_names(dataset, options, context)
        check_models(dataset, options, options.targets, context)
    if options.only_correct:
        keys = select_correct_images(dataset, options.surrogates, options, context)
    else:
        keys = sorted(entry.key for entry in dataset.sample_entries(options.limit, "limit"))

    size = dataset.resize_crop.size
    white_box_targets = [name for name in options.targets if models.is_differentiable(name, size)]
    log_audit_estimate(options, white_box_targets, len(keys), size, context)
    attacks = AuditAttacks(options, dataset, keys, context)
    attacks.run(white_box_targets)
    results = _summarize(attacks, class_names)
    distributed.run_on_rank_zero(lambda: _write_outputs(results, attacks, class_names))
    return results


def _check_output(out: str) -> None:
    AuditResults.read_if_exists(filesystem.join(out, AUDIT_FILE))  # it must not be another's file
    check_report_directory(filesystem.join(out, "report"), is_audit=True)


def _resolve_class_names(
    dataset: ShardDataset, options: AuditOptions, context: RunContext
) -> list[str]:
    names = context.models.get_base_model_names(options.targets)
    class_count = context.models.get_class_count(names, dataset.resize_crop.size)
    is_imagenet = class_count == IMAGENET_CLASS_COUNT
    if options.surrogates == DEFAULT_SURROGATES and not (is_imagenet or options.ignore_labels):
        raise InputError(
            f"surrogates is required: {names[0]} has {class_count} classes, and the default "
            f"surrogates have ImageNet's. Name other models for the same classes."
        )
    candidates = [
        dataset.manifest and dataset.manifest.class_names,
        *(context.models.load(name).class_names for name in names),
        is_imagenet and list(load_imagenet_class_names().values()),
        [f"class {index}" for index in range(class_count)],
    ]
    class_names = next(found for found in candidates if found and len(found) == class_count)
    # ImageNet's names are lists of synonyms.
    return [name.split(",")[0] for name in class_names] if is_imagenet else class_names


def _summarize(attacks: AuditAttacks, class_names: Sequence[str]) -> AuditResults:
    options, dataset, models = attacks.options, attacks.dataset, attacks.context.models
    names, epsilons = [*options.surrogates, *options.targets], options.resolved_epsilons
    fingerprints = models.get_fingerprints(names, dataset.resize_crop.size)
    targets = {
        name: TargetAudit(
            n=len(attacks.keys),
            clean_accuracy=curves.is_correct.mean(),
            warnings=list_warnings(curves, options.norm, epsilons),
            epsilons=curves.compute_metrics(epsilons),
            classes=curves.compute_class_metrics(attacks.labels, class_names),
            weights=fingerprints[name].weights,
        )
        for name, curves in attacks.curves.items()
    }
    qualifiers = [*models.list_qualifiers(names), *["only_correct"] * options.only_correct]
    if any(
        fingerprints[target].is_same_model(fingerprints[surrogate])
        for target in options.targets
        for surrogate in options.surrogates
    ):
        qualifiers.append("target among the surrogates")
    if not attacks.is_repeatable:
        qualifiers.append(NOT_REPEATABLE)
    gate = None
    if (minimum := options.min_robust_accuracy) is not None:
        gate = decide_gate(targets, options.norm, minimum, "random weights" in qualifiers)
    return AuditResults(
        targets=targets,
        gate=gate,
        norm=options.norm,
        attacks={
            "noise": "random noise of the full budget",
            "transfer": f"vea-plus with {options.passes} passes through each surrogate",
            "white_box": f"PGD with {options.restarts} restarts of {options.steps} steps",
        },
        surrogates={name: fingerprints[name].weights for name in options.surrogates},
        data=redact(options.source or get_clean_location(options)),
        data_checksum=dataset.compute_checksum(dataset.select_entries(attacks.keys)),
        size=dataset.resize_crop.size,
        labels="model-labelled" if dataset.is_model_labelled else "given",
        qualifiers=qualifiers,
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        command=format_command("audit", options),
        versions=get_versions(),
    )


def _write_outputs(results: AuditResults, attacks: AuditAttacks, class_names: list[str]) -> None:
    directory = filesystem.join(attacks.options.out, "report")
    files = render_audit_report(results, list(_iter_examples(attacks, class_names)))
    get_report_files(directory).replace(files)
    results.write(filesystem.join(attacks.options.out, AUDIT_FILE))
    output_logger.info("%s", format_audit(results))
    logger.info("The report is %s", filesystem.join(directory, PAGE_NAME))


def _iter_examples(attacks: AuditAttacks, class_names: Sequence[str]) -> Iterator[AuditExample]:
    """Yield distinct images for each target: first those that transfer at the least epsilon."""
    for target, misclassifications in attacks.misclassifications.items():
        by_row: dict[int, Misclassification] = {}
        for case in sorted(misclassifications, key=lambda m: (m.kind != "transfer", m.epsilon)):
            if case.prediction != NO_CLASS:
                by_row.setdefault(case.row, case)
        for row, case in list(by_row.items())[:MAX_EXAMPLES_PER_TARGET]:
            name, clean = _read_image(attacks.dataset, attacks.keys[row])
            _, adversarial = _read_image(case.dataset, attacks.keys[row])
            label, prediction = class_names[attacks.labels[row]], class_names[case.prediction]
            yield AuditExample(
                target, name, case.kind, case.epsilon, label, prediction, clean, adversarial
            )


def _read_image(dataset: ShardDataset, key: str) -> tuple[str, Pixels]:
    ((sample, pixels),) = dataset.read(dataset.select_entries([key]))
    return sample.name, pixels
