"""`vea run`: all stages of an experiment. Each stage skips its finished work."""

import gc
import posixpath
from collections import Counter
from dataclasses import replace
from functools import partial

from vea_dist.attacks.registry import explain_unused_options, resolve_method
from vea_dist.commands.attack import attack, check_stored_attack
from vea_dist.commands.cleanup import discard_new_shards_on_error
from vea_dist.commands.evaluate import evaluate
from vea_dist.commands.prepare import prepare
from vea_dist.commands.report import report
from vea_dist.commands.tune import tune
from vea_dist.data.dataset import ShardDataset
from vea_dist.errors import InputError
from vea_dist.options.commands import RunOptions
from vea_dist.options.experiment import ExperimentPlan, PlannedRun
from vea_dist.pipeline.attack_setup import open_dataset
from vea_dist.pipeline.image_selection import select_correct_images
from vea_dist.pipeline.model_check import check_models
from vea_dist.pipeline.run_context import RunContext
from vea_dist.pipeline.time_estimate import (
    count_attack_passes,
    count_tuning_passes,
    log_run_estimate,
)
from vea_dist.report.output_files import check_report_directory
from vea_dist.report.results_file import read_stored_results
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint import read_directory_fingerprint
from vea_dist.storage.schemas import MANIFEST_FILE, EvaluationResults, TargetMetrics
from vea_dist.tuning.journal import JournalDirectory


class ExperimentResults(dict[str, EvaluationResults]):
    """Each run's results, by the name of its directory in `out`, such as "vea_mi"."""

    @property
    def targets(self) -> dict[str, TargetMetrics]:
        """The metrics of each target, in an experiment with one run."""
        if len(self) != 1:
            raise InputError(f"The experiment has {len(self)} results. Select one of {list(self)}.")
        return next(iter(self.values())).targets


def run(options: RunOptions, context: RunContext) -> ExperimentResults:
    """Run `options.stages`, and return the results if they include evaluate or report."""
    plan = ExperimentPlan.from_options(options, explain_unused_options)
    distributed = context.distributed
    models = [*plan.surrogates, *options.targets]
    context.models.validate(models)
    for planned in plan.runs.values():
        resolve_method(planned.attack)  # so that a bad import path fails before any work
    context = replace(context, size_models=models)
    if "report" in options.stages:
        distributed.run_on_rank_zero(partial(check_report_directory, plan.report.out))
    with discard_new_shards_on_error(plan.prepare, distributed, partial(_has_stored_work, plan)):
        results = _run_stages(options, plan, context)
    if "report" in options.stages and results:
        distributed.run_on_rank_zero(partial(report, plan.report))
    return results


def _run_stages(
    options: RunOptions, plan: ExperimentPlan, context: RunContext
) -> ExperimentResults:
    stages, results = set(options.stages), ExperimentResults()
    for preparation in plan.prepare:
        # On finished shards, `prepare` only checks that the images and labels have not changed.
        is_finished = filesystem.exists(filesystem.join(preparation.out, MANIFEST_FILE))
        if "prepare" in stages or (is_finished and filesystem.exists(preparation.source)):
            context.distributed.run_on_rank_zero(
                partial(prepare, preparation, context.get_default_size)
            )
    for planned in plan.runs.values() if stages & {"tune", "attack"} else ():
        dataset = _open_input(planned, context)
        check_models(dataset, planned.attack, options.targets, context)
        if not options.only_correct:  # so that an unreadable image is found before tuning
            dataset.compute_checksum(dataset.sample_entries(options.limit, "limit"))
    if stages & {"tune", "attack"}:
        _log_estimate(options, plan, context)
    for tuning in plan.tune if "tune" in stages else ():
        if options.only is None or options.only < len(tuning.surrogates):
            name = posixpath.basename(tuning.out).removesuffix(".json")
            tune(replace(tuning, only=options.only), context, f"tune/{name}")
    if options.only is not None and not all(filesystem.exists(tuning.out) for tuning in plan.tune):
        return results
    keys = None
    if options.only_correct and stages & {"attack", "evaluate", "report"}:
        dataset = _open_input(next(iter(plan.runs.values())), context)
        keys = select_correct_images(dataset, plan.surrogates, options, context)
    for name, planned in plan.runs.items():
        if "attack" in stages:
            attack(planned.attack, context, f"attack/{name}", keys)
            gc.collect()  # a Trainer's reference cycles keep its surrogates' copies in memory
        elif stages & {"evaluate", "report"}:
            check_stored_attack(planned.attack, context, keys)
        if "evaluate" in stages:
            results[name] = evaluate(planned.evaluate, context)
        elif "report" in stages:
            results[name] = _read_current_results(planned, context)
    return results


def _open_input(planned: PlannedRun, context: RunContext) -> ShardDataset:
    options = planned.attack
    return open_dataset(options.data, options, read_directory_fingerprint(options.out), context)


def _log_estimate(options: RunOptions, plan: ExperimentPlan, context: RunContext) -> None:
    dataset = _open_input(next(iter(plan.runs.values())), context)
    image_count = len(dataset.entries)
    tuning_passes, attack_passes = Counter[str](), Counter[str]()
    for tuning in plan.tune if "tune" in options.stages else ():
        if not filesystem.exists(tuning.out):
            pool = open_dataset(tuning.data, tuning, None, context)
            tuning_passes += count_tuning_passes(tuning, len(pool.entries))
    for planned in plan.runs.values() if "attack" in options.stages else ():
        if not filesystem.exists(filesystem.join(planned.attack.out, MANIFEST_FILE)):
            count = min(options.limit or image_count, image_count)
            attack_passes += count_attack_passes(planned.attack, options.targets, count)
    log_run_estimate(options, tuning_passes, attack_passes, dataset.resize_crop.size, context)


def _read_current_results(planned: PlannedRun, context: RunContext) -> EvaluationResults:
    """Return the stored results, after checking that they are of this attack and these targets."""
    options, results = planned.evaluate, EvaluationResults.read(planned.evaluate.out)
    if sorted(results.targets) != sorted(options.targets):
        raise InputError(
            f"{options.out} has the targets {', '.join(results.targets)}, not "
            f"{', '.join(options.targets)}. Add evaluate to stages."
        )
    stored_attack, attack_settings = (
        read_directory_fingerprint(options.data),
        results.attack_settings,
    )
    if not (stored_attack and attack_settings and results.settings):
        raise InputError(f"{options.out} records no attack. Delete it, and add evaluate to stages.")
    if attack_settings.model_dump() != stored_attack.settings:
        raise InputError(f"{options.out} is of another attack than {options.data}. Delete it.")
    user_models = [name for name in results.settings.models if name in options.models]
    current = context.models.get_fingerprints(user_models, attack_settings.size)
    update = {"models": results.settings.models | current}
    read_stored_results(options.out, results.settings.model_copy(update=update))
    return results


def _has_stored_work(plan: ExperimentPlan) -> bool:
    journals = (JournalDirectory(tuning.out).read_fingerprint() for tuning in plan.tune)
    attacks = (read_directory_fingerprint(planned.attack.out) for planned in plan.runs.values())
    return any(journals) or any(attacks)
