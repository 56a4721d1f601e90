"""The attacks of `vea audit`, each run only on the images whose outcome is still unknown."""

import gc
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from vea_dist.attacks.methods.vea_plus import VeaPlus
from vea_dist.commands.attack import attack
from vea_dist.data.dataset import ShardDataset
from vea_dist.epsilon import format_epsilon
from vea_dist.evaluation.robustness import AttackKind, Mask, RobustnessCurves
from vea_dist.options.audit import plan_attack
from vea_dist.options.commands import AuditOptions
from vea_dist.pipeline.prediction import predict_with_models
from vea_dist.pipeline.run_context import RunContext
from vea_dist.pipeline.shard_writer import validate_failure_count
from vea_dist.storage import filesystem
from vea_dist.storage.schemas import NOT_REPEATABLE, AttackRecord


@dataclass(frozen=True)
class Misclassification:
    """An image that one attack first made a target misclassify."""

    kind: AttackKind
    epsilon: float
    row: int  # its index in `AuditAttacks.keys`
    prediction: int
    dataset: ShardDataset  # the adversarial images


class AuditAttacks:
    """Runs the stages `attack` and `evaluate` for each epsilon, in ascending order.

    Args:
        options: The audit's options.
        dataset: The clean images.
        keys: The N audited images, sorted.
        context: The process group and the models.

    Attributes:
        labels: Shape (N,). For images without labels, the surrogates' prediction.
        curves: The outcomes, by target.
        misclassifications: The successes of the attacks, by target.
        is_repeatable: Whether every attack ran in deterministic mode.
    """

    def __init__(
        self, options: AuditOptions, dataset: ShardDataset, keys: list[str], context: RunContext
    ) -> None:
        self.options, self.dataset, self.context = options, dataset, context
        self.keys = np.array(keys, object)
        self.is_repeatable = True
        labelled = dataset
        if not dataset.is_labelled:  # any attack stores the surrogates' prediction as the label
            labelled, _ = self._attack("noise", options.resolved_epsilons[0], keys)
        labels = {entry.key: entry.label for entry in labelled.entries}
        self.labels = np.array([labels[key] for key in keys])
        predictions = self._predict(dataset, keys, options.targets, options.out)
        self.curves = {
            target: RobustnessCurves(self.labels == predictions[target])
            for target in options.targets
        }
        self.misclassifications: dict[str, list[Misclassification]] = {
            target: [] for target in options.targets
        }

    def run(self, white_box_targets: Sequence[str]) -> None:
        """Fill in `curves`. Noise and the transfer attack are shared among the targets."""
        for epsilon in self.options.resolved_epsilons:
            self._run_attack("noise", epsilon, self.options.targets)
            self._run_attack("transfer", epsilon, self.options.targets)
            for target in white_box_targets:
                self._run_attack("white_box", epsilon, [target])

    def _run_attack(self, kind: AttackKind, epsilon: float, targets: Sequence[str]) -> None:
        pending = {target: self.curves[target].get_pending(kind) for target in targets}
        rows = np.flatnonzero(np.any(list(pending.values()), axis=0))
        misclassified: dict[str, Mask] = {t: np.zeros(len(self.keys), bool) for t in targets}
        if keys := self.keys[rows].tolist():
            active = [target for target in targets if pending[target].any()]
            white_box_target = targets[0] if kind == "white_box" else ""
            adversarial, record = self._attack(kind, epsilon, keys, white_box_target)
            directory = posixpath.dirname(adversarial.location)
            for target, classes in self._predict(adversarial, keys, active, directory).items():
                misclassified[target][rows] = self.labels[rows] != classes
                self._record_diagnostics(self.curves[target], kind, epsilon, record)
                self.misclassifications[target] += [
                    Misclassification(kind, epsilon, row, prediction, adversarial)
                    for row, prediction in zip(rows.tolist(), classes, strict=True)
                    if misclassified[target][row] and pending[target][row]
                ]
        for target in targets:
            self.curves[target].record(kind, misclassified[target])

    def _attack(
        self, kind: AttackKind, epsilon: float, keys: list[str], target: str = ""
    ) -> tuple[ShardDataset, AttackRecord]:
        options = plan_attack(self.options, kind, epsilon, keys, target, VeaPlus.version)
        name = " ".join(filter(None, [kind, target, format_epsilon(options.norm, epsilon)]))
        manifest = attack(
            options,
            self.context,
            f"audit/{name}",
            keys,
            allow_failures=True,
            score_surrogates=kind == "transfer",
        )
        gc.collect()  # a Trainer's reference cycles keep its surrogates' copies in memory
        assert manifest.attack is not None
        self.is_repeatable &= NOT_REPEATABLE not in manifest.attack.qualifiers
        if kind != "white_box":  # a target without a gradient is a finding, not an error
            validate_failure_count(manifest.attack.unchanged, len(self.keys))
        return ShardDataset.open(options.out, indexer=self.context.indexer), manifest.attack

    def _predict(
        self, dataset: ShardDataset, keys: list[str], targets: Sequence[str], directory: str
    ) -> dict[str, list[int]]:
        options, chunks = self.options, filesystem.join(directory, "predictions")
        return predict_with_models(
            dataset, keys, targets, options.seed, chunks, options.batch_size, self.context
        )

    @staticmethod
    def _record_diagnostics(
        curves: RobustnessCurves, kind: AttackKind, epsilon: float, record: AttackRecord
    ) -> None:
        if kind == "white_box":
            curves.unconverged_counts[epsilon] = record.unconverged
            curves.zero_gradient_count = max(curves.zero_gradient_count, len(record.unchanged))
        elif kind == "transfer" and record.surrogates:
            surrogates = record.surrogates.values()
            success = fmean(surrogate.white_box_success or 0 for surrogate in surrogates)
            curves.surrogate_success = max(curves.surrogate_success or 0, success)
