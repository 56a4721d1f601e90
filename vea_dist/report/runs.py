"""The labels, order and grouping of the runs in a report."""

from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

from vea_dist.options.attack import BASES
from vea_dist.report import console
from vea_dist.storage.fingerprint_schemas import AttackFingerprint
from vea_dist.storage.schemas import EvaluationResults, TargetMetrics

# Fingerprint fields that a section title or a qualifier shows, or that are too large for a label.
_UNLABELLED = {"data", "size", "crop", "ignore_labels", "models", "params", "subset"}
SETTINGS = [name for name in AttackFingerprint.model_fields if name not in _UNLABELLED]
COMMON_SETTINGS = ("norm", "epsilon", "seed", "surrogates", "precision", "images")
METHOD_ORDER = ["ens", "svre", "adaea", "smer", "vea", "vea-plus"]  # other methods follow


@dataclass
class ReportRun:
    """One results file in a report, or several that differ only in their seed.

    Args:
        location: The file's path or URL.
        results: Its content.
        varied: The settings that distinguish it from the report's other runs.
        gallery_png: Its gallery image, if there is one.
        other_seeds: The results of the runs that were merged into this one.
    """

    location: str
    results: EvaluationResults
    varied: list[str]
    gallery_png: bytes | None = None
    other_seeds: list[EvaluationResults] = field(default_factory=list)

    @property
    def replicates(self) -> list[EvaluationResults]:
        """The results of each seed."""
        return [self.results, *self.other_seeds]

    @property
    def name(self) -> str:
        """The name given to the attack, or else its method, or else the file's location."""
        return self.results.name or self.get_setting("method") or self.location

    def list_metrics(self, target: str) -> list[TargetMetrics]:
        """Return the metrics of the model `target` for each seed; empty if it was not scored."""
        return [results.targets[target] for results in self.replicates if target in results.targets]

    def list_group_rates(self, group: str) -> list[float]:
        """Return the mean black-box ASR of `group` for each seed that has one."""
        rates = (results.groups.get(group) for results in self.replicates)
        return [rate.asr for rate in rates if rate and rate.asr is not None]

    def list_target_rates(self, target: str) -> list[float]:
        """Return the ASR against the model `target` for each seed that has one."""
        return [metrics.asr for metrics in self.list_metrics(target) if metrics.asr is not None]

    def is_white_box(self, target: str) -> bool:
        """Return whether the model `target` was a surrogate."""
        return any(metrics.white_box for metrics in self.list_metrics(target))

    def get_setting(self, name: str) -> Any:
        """Return the attack setting `name`, or None if the attack is unknown."""
        return _get_setting(self.results, name)

    def format_variant(self, *omitted: str) -> str:
        """Return the varied settings, except method, base and `omitted`, and the qualifiers."""
        omitted += ("method", "base", "targeted")
        labels = [self._format_setting(name) for name in self.varied if name not in omitted]
        return ", ".join([*labels, *console.list_qualifiers(self.results)])

    def format_title(self, *omitted: str) -> str:
        """Return the method, the base attack and `format_variant(*omitted)`."""
        attack = console.format_attack_name(self.results) or self.location
        return ", ".join(filter(None, (attack, self.format_variant(*omitted))))

    def get_asr_percent(self, group: str = "all") -> float | None:
        """Return the mean black-box ASR of `group` in %, or None if it has none."""
        rates = self.list_group_rates(group)
        return 100 * fmean(rates) if rates else None

    def _format_setting(self, name: str) -> str:
        value = self.get_setting(name)
        if name == "epsilon":
            return console.format_run_budget(self.results)
        if name == "seed" and self.other_seeds:
            return f"{len(self.replicates)} seeds"
        if name in ("method_arguments", "method_source"):  # hashes
            return f"{name} {value[:8]}" if value else f"no {name}"
        if isinstance(value, bool):
            return name if value else f"no {name}"
        if isinstance(value, list):
            return " + ".join(value) or f"no {name}"
        return f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"


class Section(NamedTuple):
    """A set of comparable runs, with the suffixes of its file names and titles."""

    runs: list[ReportRun]
    file_suffix: str
    title_suffix: str


def build_runs(results_by_location: dict[str, EvaluationResults]) -> list[ReportRun]:
    """Determine which settings distinguish each run, and sort the runs.

    Args:
        results_by_location: The content of each results file.

    Returns:
        The runs, by base attack and then by method.
    """
    all_results, runs = list(results_by_location.values()), []
    for location, results in results_by_location.items():
        # A hyperparameter such as `loop` is labelled only if it varies within the run's method.
        method = _get_setting(results, "method")
        same_method = [other for other in all_results if _get_setting(other, "method") == method]
        varied = [
            name
            for name in (SETTINGS if results.attack_settings else ["epsilon"])
            if _is_varied(name, all_results if name in COMMON_SETTINGS else same_method)
        ]
        runs.append(ReportRun(location, results, varied))
    return sorted(runs, key=_get_sort_key)


def merge_seeds(runs: list[ReportRun]) -> list[ReportRun]:
    """Merge the runs that differ only in their seed.

    Args:
        runs: Runs of one seed each, in display order.

    Returns:
        One run for each set of replicates, in the same order.
    """
    merged: list[ReportRun] = []
    for run in runs:
        for candidate in merged:
            if all(_is_replicate(run.results, other) for other in candidate.replicates):
                candidate.other_seeds.append(run.results)
                break
        else:
            merged.append(replace(run, other_seeds=[]))
    return merged


def select_surrogate_runs(runs: list[ReportRun]) -> list[ReportRun]:
    """Select the rows of the surrogate-by-target matrix.

    Args:
        runs: Comparable runs, in display order.

    Returns:
        The runs with known surrogates, or none if they all have the same.
    """
    known = [run for run in runs if run.get_setting("surrogates")]
    return known if _is_varied("surrogates", [run.results for run in known]) else []


def list_targets(runs: list[ReportRun]) -> list[str]:
    """Return the name of every target model of `runs`, in order of first appearance."""
    return list(dict.fromkeys(name for run in runs for name in run.results.targets))


def split_comparable_runs(runs: list[ReportRun]) -> list[Section]:
    """Group runs by their images and their goal, since only such runs may share a table.

    Args:
        runs: The runs, in display order.

    Returns:
        One section for each group. A single section has empty suffixes.
    """
    groups: list[list[ReportRun]] = []
    for run in runs:
        for group in groups:
            if not console.find_incompatibility(group[0].results, run.results):
                group.append(run)
                break
        else:
            groups.append([run])
    if len(groups) == 1:
        return [Section(runs, "", "")]
    sections = []
    for number, group in enumerate(groups, start=1):
        goal = "targeted" if console.is_targeted(group[0].results) else "untargeted"
        title = f" (set {number}: {console.format_images(group[0].results)}, {goal})"
        sections.append(Section(group, f"-{number}" * (number > 1), title))
    return sections


def _is_replicate(first: EvaluationResults, second: EvaluationResults) -> bool:
    """Return whether the runs have different seeds, and otherwise the same settings and models."""
    attack, other_attack = first.attack_settings, second.attack_settings
    if not (attack and other_attack and first.settings and second.settings):
        return False
    tuning, other_tuning = (
        results.attack.parameters.settings if results.attack and results.attack.parameters else None
        for results in (first, second)
    )
    ignored = ["seed", "data"]  # `find_incompatibility` compares the images
    if tuning and other_tuning and not tuning.list_differences(other_tuning, ["seed"]):
        ignored.append("params")  # each seed may have its own tuning
    return (
        attack.seed != other_attack.seed
        and first.name == second.name
        and console.list_qualifiers(first) == console.list_qualifiers(second)
        and not attack.list_differences(other_attack, ignored)
        and not first.settings.list_differences(second.settings, ["data", "clean", "seed"])
        and not console.find_incompatibility(first, second)
    )


def _get_setting(results: EvaluationResults, name: str) -> Any:
    if name == "base":
        return console.get_base_attack(results)
    return getattr(results.attack_settings, name, None)


def _is_varied(name: str, all_results: list[EvaluationResults]) -> bool:
    if name == "epsilon":  # other tools' images have a declared or a measured one
        return len(set(map(console.format_run_budget, all_results))) > 1
    known = [results for results in all_results if results.attack_settings]
    return len({repr(_get_setting(results, name)) for results in known}) > 1


def _get_sort_key(run: ReportRun) -> list[tuple[int, str]]:
    pairs = (run.get_setting("base"), BASES), (run.get_setting("method"), METHOD_ORDER)
    return [
        (order.index(name) if name in order else len(order), name or "") for name, order in pairs
    ]
