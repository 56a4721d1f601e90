"""`vea evaluate`: each target's clean accuracy and attack success rate."""

import logging
from dataclasses import asdict, dataclass
from functools import partial

from vea_dist.data.dataset import ShardDataset
from vea_dist.data.directory_dataset import is_image_directory
from vea_dist.data.directory_pairs import LabelSource, open_directory_pairs
from vea_dist.data.paired_dataset import PairedDataset, open_shard_pairs
from vea_dist.errors import InputError
from vea_dist.evaluation.accuracy_check import diagnose_low_accuracy
from vea_dist.evaluation.metrics import PairedPredictions, compute_group_rates
from vea_dist.evaluation.perturbation import (
    get_declared_budget,
    measure_distances,
    summarize_distances,
)
from vea_dist.options.commands import EvaluateOptions
from vea_dist.pipeline.evaluation_module import (
    DatasetPredictions,
    remove_prediction_chunks,
)
from vea_dist.pipeline.prediction import predict_dataset
from vea_dist.pipeline.run_context import RunContext
from vea_dist.progress import output_logger
from vea_dist.report.console import format_results
from vea_dist.report.results_file import read_stored_results, write_results
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint_schemas import EvaluationFingerprint
from vea_dist.storage.json_document import hash_json
from vea_dist.storage.schemas import (
    TIMING_FILE,
    EvaluationResults,
    Perturbation,
    Timing,
    get_versions,
)

logger = logging.getLogger(__name__)


def evaluate(options: EvaluateOptions, context: RunContext) -> EvaluationResults:
    """Score the targets, unless `options.out` holds their results already."""
    evaluation = _Evaluation.open(options, context)
    distributed, fingerprint = context.distributed, evaluation.fingerprint
    results = stored = distributed.run_on_rank_zero(
        lambda: read_stored_results(options.out, fingerprint)
    )
    declared = {"name": options.name, "budget": get_declared_budget(options)}
    is_declaration_stored = stored is not None and stored.model_copy(update=declared) == stored
    if results and results.settings and fingerprint.is_reusable(results.settings):
        logger.info("Reusing %s: its images and targets have not changed.", options.out)
        if not (is_declaration_stored and results.perturbation):
            results = results.model_copy(update=declared | {"perturbation": evaluation.measure()})
            distributed.run_on_rank_zero(partial(results.write, options.out))
    else:
        perturbation = evaluation.measure()
        try:
            results, predictions = evaluation.score(perturbation, is_new=stored is None)
        except InputError:
            if distributed.is_rank_zero:
                remove_prediction_chunks(evaluation.chunk_directory)
            raise
        is_format_1 = stored is not None and stored.format == 1
        if stored and is_format_1 and is_declaration_stored and stored.targets == results.targets:
            logger.info("%s was scored again, and has not changed.", options.out)
        else:
            datasets = evaluation.pairs.clean, evaluation.pairs.adversarial
            distributed.run_on_rank_zero(
                lambda: write_results(options.out, results, predictions, *datasets)
            )
        distributed.run_on_rank_zero(lambda: remove_prediction_chunks(evaluation.chunk_directory))
    output_logger.info("%s", format_results(results))
    return results


def _open_pairs(options: EvaluateOptions, context: RunContext) -> PairedDataset:
    if context.distributed.run_on_rank_zero(partial(is_image_directory, options.data)):
        return open_directory_pairs(
            options.data,
            options.clean,
            LabelSource(options.labels, options.classes),
            options.allow_missing,
            context.indexer,
        )
    adversarial = ShardDataset.open(options.data, indexer=context.indexer)
    if options.labels or options.classes:
        raise InputError(
            f"labels and classes apply to a directory of images, but {options.data} holds shards, "
            "which contain their own labels."
        )
    if options.targeted and (attack := adversarial.attack_settings) and not attack.targeted:
        raise InputError(f"targeted is set, but {options.data} holds an untargeted attack.")
    pairs = open_shard_pairs(adversarial, options.clean)
    if not adversarial.is_labelled:
        raise InputError(f"{options.data} has no labels (.cls files) to score against.")
    return pairs


@dataclass
class _Evaluation:
    options: EvaluateOptions
    context: RunContext
    pairs: PairedDataset
    fingerprint: EvaluationFingerprint

    @classmethod
    def open(cls, options: EvaluateOptions, context: RunContext) -> "_Evaluation":
        models = context.models
        names = models.get_base_model_names(options.targets)
        models.validate(names)
        pairs = _open_pairs(options, context)
        adversarial = pairs.adversarial
        size, attack = adversarial.resize_crop.size, adversarial.attack_settings
        pairs.validate_classes(models.get_class_count(names, size), names[0], options.targeted)
        seed = options.seed if options.seed is not None else attack.seed if attack else 0
        is_randomized = any(info.is_randomized for info in models.inspect(names, size).values())
        fingerprint = EvaluationFingerprint(
            data=adversarial.compute_checksum(),
            clean=pairs.compute_clean_checksum(),
            targets=sorted(options.targets),
            models=models.get_fingerprints(names, size),
            seed=seed if is_randomized else None,
            targeted=options.targeted and attack is None,
        )
        return cls(options, context, pairs, fingerprint)

    @property
    def chunk_directory(self) -> str:
        return filesystem.get_sidecar_path(self.options.out, ".progress")

    def measure(self) -> Perturbation:
        """Measure the perturbation. An image over the declared budget raises `InputError`."""
        budget = get_declared_budget(self.options)
        measure = partial(measure_distances, self.pairs, [budget] if budget else [])
        entries = self.pairs.adversarial.entries
        return summarize_distances(self.context.indexer.map_partitions(measure, entries))

    def score(
        self, perturbation: Perturbation, is_new: bool
    ) -> tuple[EvaluationResults, PairedPredictions]:
        models, fingerprint = self.context.models, self.fingerprint
        clean, adversarial = self.pairs.clean, self.pairs.adversarial
        attack, size = adversarial.attack_settings, adversarial.resize_crop.size
        entries = sorted(adversarial.entries, key=lambda entry: entry.key)
        keys, labels = [entry.key for entry in entries], [entry.label or 0 for entry in entries]
        names = {target: models.parse_target(target).model_name for target in self.options.targets}
        infos = models.inspect(names.values(), size)

        cache = self.context.clean_predictions
        source = fingerprint.clean, asdict(clean.resize_crop)
        cache_key = hash_json([source, keys, list(names), fingerprint.seed])
        if cache_key not in cache:
            cache[cache_key] = self._predict("clean", clean, keys)
        before = cache[cache_key]
        for target, name in names.items():
            problem = diagnose_low_accuracy(labels, before.classes[target], infos[name].class_count)
            if problem and models.get_spec(name).pretrained and not self.options.allow_chance:
                raise InputError(f"Target {target} {problem}")
        if is_new:  # the input is valid by now
            self.context.indexer.save()
        after = self._predict("adversarial", adversarial, keys)

        targeted = attack.targeted if attack else fingerprint.targeted
        clean_classes = {target: before.classes[target] for target in names}
        predictions = PairedPredictions(entries, clean_classes, after.classes, targeted)
        metrics, surrogates = {}, attack.models.values() if attack else ()
        for target, name in names.items():
            is_white_box = any(map(fingerprint.models[name].is_same_model, surrogates))
            metrics[target] = predictions.compute_metrics(target, is_white_box, infos[name].group)
        record = adversarial.manifest.attack if adversarial.manifest else None
        qualifiers = [*(record.qualifiers if record else ()), *models.list_qualifiers(infos)]
        qualifiers += self.pairs.list_qualifiers()
        timing_path = filesystem.join(adversarial.directory, TIMING_FILE)
        results = EvaluationResults(
            targets=metrics,
            groups=compute_group_rates(metrics),
            adversarial_accuracy={
                target: predictions.compute_adversarial_accuracy(target) for target in names
            },
            perturbation=perturbation,
            name=self.options.name,
            budget=get_declared_budget(self.options),
            labels="model-labelled" if adversarial.is_model_labelled else "given",
            qualifiers=list(dict.fromkeys(qualifiers)),
            size=self.pairs.common_size,
            images=hash_json([(entry.key, entry.label) for entry in entries]),
            pixels=before.pixels_checksum,
            target_classes=hash_json([entry.target for entry in entries]) if targeted else None,
            settings=fingerprint,
            attack_settings=attack,
            attack=record,
            timing=Timing.read_if_exists(timing_path) if record else None,
            versions=get_versions(),
        )
        return results, predictions

    def _predict(self, split: str, dataset: ShardDataset, keys: list[str]) -> DatasetPredictions:
        arguments = self.fingerprint, self.chunk_directory, self.options.batch_size, self.context
        return predict_dataset(dataset, keys, split, *arguments)
