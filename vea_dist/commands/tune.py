"""`vea tune`: each surrogate's augmentation parameters, by Bayesian optimisation."""

import logging
from itertools import chain

from vea_dist.attacks.attack import Attack
from vea_dist.distributed.trainer import run_predict_job
from vea_dist.options.attack import (
    DEFAULT_AUGMENTATION_PARAMS,
    AttackSettings,
    CommonAttackSettings,
)
from vea_dist.options.commands import TuneOptions
from vea_dist.pipeline.attack_setup import (
    create_attack,
    describe_inputs,
    list_ignored_settings,
    open_dataset,
)
from vea_dist.pipeline.progress_callback import ProgressCallback
from vea_dist.pipeline.run_context import RunContext
from vea_dist.pipeline.tuning_module import (
    JournalWriter,
    TuningDataset,
    TuningModule,
    sample_trial_keys,
)
from vea_dist.storage.fingerprint import check_settings_match
from vea_dist.storage.fingerprint_schemas import TuningFingerprint
from vea_dist.storage.schemas import ComputeCost, RunFingerprint, TunedParameters
from vea_dist.tuning.journal import (
    JournalDirectory,
    get_best_trial,
    list_pending_trials,
    merge_journals,
)

logger = logging.getLogger(__name__)


def tune(
    options: TuneOptions, context: RunContext, log_prefix: str = "tune"
) -> TunedParameters | None:
    """Run the missing trials. Return the parameters, or None if another job has trials left."""
    distributed, journals = context.distributed, JournalDirectory(options.out)
    finished = distributed.run_on_rank_zero(lambda: TunedParameters.read_if_exists(options.out))
    stored = distributed.run_on_rank_zero(journals.read_fingerprint)
    if finished:
        stored = RunFingerprint(
            settings=finished.settings.model_dump() if finished.settings else {}
        )
    context.models.validate(options.surrogates)
    dataset = open_dataset(options.data, options, stored, context)
    settings = options.get_shared_values(CommonAttackSettings)
    attack = create_attack(options, AttackSettings(**settings), None, dataset, stored, context)
    entries = dataset.select_entries(chain.from_iterable(sample_trial_keys(dataset, options)))
    data_fields = dataset.compute_fingerprint(entries, stored)
    fingerprint = TuningFingerprint(
        **describe_inputs(attack, data_fields, options.ignore_labels, context),
        **settings,
        n_calls=options.n_calls,
        sample_size=min(options.sample_size, len(dataset.entries)),
    )
    if stored:
        ignored = list_ignored_settings(attack, is_finished=bool(finished))
        check_settings_match(stored.settings, fingerprint, options.out, ignored)
    if finished:
        logger.info("%s is finished already.", options.out)
        return finished

    images = TuningDataset(dataset, attack, options, distributed)
    for index in range(len(options.surrogates)) if options.only is None else [options.only]:
        _tune_surrogate(attack, index, images, journals, fingerprint, context, log_prefix)
    return distributed.run_on_rank_zero(lambda: _write_parameters(journals, fingerprint, context))


def _tune_surrogate(
    attack: Attack,
    index: int,
    images: TuningDataset,
    journals: JournalDirectory,
    fingerprint: TuningFingerprint,
    context: RunContext,
    log_prefix: str,
) -> None:
    distributed, name = context.distributed, fingerprint.surrogates[index]
    journal = distributed.run_on_rank_zero(lambda: journals.read(index, fingerprint))
    if trials := list_pending_trials(journal, fingerprint.n_calls):
        image_count = sum(len(images.trial_keys[trial.number]) for trial in trials)
        progress = ProgressCallback(f"tune {name}", image_count)
        module = TuningModule(
            attack, index, images, journal, distributed, f"{log_prefix}/{name}", progress.advance
        )
        writer = JournalWriter(journals, fingerprint, journal)
        callbacks = progress, writer, context.create_index_callback()
        run_predict_job(module, iter(trials), callbacks, distributed, context.logger)


def _write_parameters(
    directory: JournalDirectory, fingerprint: TuningFingerprint, context: RunContext
) -> TunedParameters | None:
    """Write and return the parameters if every journal is complete; otherwise return None."""
    names, out = fingerprint.surrogates, directory.params_path
    journals = {name: directory.read(index, fingerprint) for index, name in enumerate(names)}
    if pending := [
        name for name in names if list_pending_trials(journals[name], fingerprint.n_calls)
    ]:
        logger.info("%s will be written when %s is tuned too.", out, ", ".join(pending))
        return None
    parameters = merge_journals(journals)
    flops = sum(context.models.count_flops(name, fingerprint.size) for name in names)
    parameters.settings, parameters.cost = fingerprint, _compute_cost(fingerprint, flops)
    parameters.write(out)
    for name, strategies in parameters.search.items():
        for strategy, trials in strategies.items():
            best = get_best_trial(trials)
            values = ", ".join(f"{key}={value:.2f}" for key, value in best.values.items())
            is_flat = f"{name} {strategy}" in parameters.flat
            remark = " Most trials tie, so the logit margin decided." * is_flat
            logger.info(
                "%s %s: %s, success %.0f%%.%s", name, strategy, values, 100 * best.success, remark
            )
    logger.info("Wrote %s.", out)
    return parameters


def _compute_cost(fingerprint: TuningFingerprint, ensemble_flops: int) -> ComputeCost:
    trial_count = len(DEFAULT_AUGMENTATION_PARAMS) * fingerprint.n_calls  # for each surrogate
    image_count = trial_count * fingerprint.sample_size
    passes = image_count * fingerprint.steps
    forwards = passes + image_count * (len(fingerprint.surrogates) - 1)  # on the others' images
    return ComputeCost(passes=passes, forwards=forwards, flops=(passes + forwards) * ensemble_flops)
