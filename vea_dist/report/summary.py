"""The sentences that open a report: each target's accuracy under the strongest attack."""

from statistics import fmean
from typing import NamedTuple

from vea_dist.report import console
from vea_dist.report.runs import ReportRun, Section, merge_seeds, split_comparable_runs
from vea_dist.storage.schemas import EvaluationResults


class Summary(NamedTuple):
    """One sentence for each target model of a run, and notes on how to read them."""

    sentences: list[str]
    notes: list[str]


def build_summaries(runs: list[ReportRun]) -> list[Summary]:
    """Summarise the strongest run of each set of comparable runs.

    Args:
        runs: The runs, in display order.

    Returns:
        One summary for each set.
    """
    return [_summarize_section(section) for section in split_comparable_runs(runs)]


def _summarize_section(section: Section) -> Summary:
    runs = merge_seeds(section.runs)
    run = max(runs, key=_get_sort_key)
    subject = f"The strongest of {len(runs)} attacks" if len(runs) > 1 else "Attack"
    notes = [f"{subject}{section.title_suffix}: {run.format_title()}."]
    others = (other.results for other in runs if other is not run)
    differences = (console.describe_budget_difference(run.results, other) for other in others)
    notes += dict.fromkeys(line for lines in differences for line in lines)
    return Summary([_describe_target(run, target) for target in run.results.targets], notes)


def _get_sort_key(run: ReportRun) -> tuple[bool, float]:
    """Return a sort key: whether `run` has black-box targets, then its mean ASR."""
    if rates := run.list_group_rates("all"):
        return True, fmean(rates)
    rates = [rate for target in run.results.targets for rate in run.list_target_rates(target)]
    return False, fmean(rates or [0])


def _describe_target(run: ReportRun, target: str) -> str:
    results, clauses = run.results, []
    before = fmean(metrics.clean_accuracy for metrics in run.list_metrics(target))
    # Without true labels, the rate is the agreement with the surrogates' clean predictions.
    is_model_labelled = results.labels == "model-labelled"
    measure = "agreement with the surrogates' labels" if is_model_labelled else "accuracy"
    accuracies = [_get_adversarial_accuracy(replicate, target) for replicate in run.replicates]
    rates = run.list_target_rates(target)
    budget = console.format_run_budget(results).removeprefix("epsilon ")
    if None in accuracies:
        clauses.append(f"clean {measure} is {before:.0%}")
    else:
        after = fmean(accuracy or 0 for accuracy in accuracies)
        change = f"{'falls' if after < before else 'rises'} from {before:.0%} to {after:.0%}"
        is_equal = f"{before:.0%}" == f"{after:.0%}"
        clauses.append(f"{measure} {f'stays at {after:.0%}' if is_equal else change} at {budget}")
    if rates and console.is_targeted(results):
        clauses.append(f"{fmean(rates):.0%} of the images reach their target class")
    elif rates and None in accuracies:
        clauses.append(f"the attack succeeds on {fmean(rates):.0%} of the images")
    if rates and None in accuracies:
        clauses[-1] += f" at {budget}"
    return f"{target}{' (white-box)' * run.is_white_box(target)}: {'; '.join(clauses)}."


def _get_adversarial_accuracy(results: EvaluationResults, target: str) -> float | None:
    """Return the stored accuracy or, for format 1, derive it from an untargeted ASR."""
    if target in results.adversarial_accuracy:
        return results.adversarial_accuracy[target]
    metrics = results.targets[target]
    if metrics.asr is None or metrics.n_unchanged or console.is_targeted(results):
        return None
    return 1 - metrics.asr
