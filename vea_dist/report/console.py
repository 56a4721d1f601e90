"""Text summaries of evaluation results. ASR is the attack success rate."""

import numpy as np

from vea_dist.epsilon import format_labelled_epsilon
from vea_dist.errors import InputError
from vea_dist.evaluation.intervals import compute_paired_difference
from vea_dist.evaluation.metrics import decode_successes
from vea_dist.image_size import format_size
from vea_dist.options.methods import METHOD_OPTIONS, MethodOptions
from vea_dist.report.table_formats import format_plain
from vea_dist.storage.schemas import (
    Budget,
    EvaluationResults,
    Perturbation,
    SuccessRate,
    TargetMetrics,
)

GROUP_LABELS = {"vit": "ViTs", "cnn": "CNNs", "all": "all"}
MAX_USUAL_LINF = 16 / 255  # the largest budget that transfer benchmarks commonly use


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage without the sign, or as "n/a" if it is None."""
    return "n/a" if fraction is None else f"{100 * fraction:.1f}"


def format_interval(rate: SuccessRate) -> str:
    """Format the 95% confidence interval of `rate` in percent."""
    return " to ".join(map(format_percent, rate.asr_interval))


def get_budget(results: EvaluationResults) -> Budget | None:
    """Return the attack's own budget, or else the declared one, or None if there is neither."""
    if settings := results.attack_settings:
        return Budget(norm=settings.norm, epsilon=settings.epsilon)
    return results.budget


def is_targeted(results: EvaluationResults) -> bool:
    """Return whether success in `results` means predicting a target class."""
    settings = results.attack_settings
    return settings.targeted if settings else results.target_classes is not None


def format_run_budget(results: EvaluationResults) -> str:
    """Format the perturbation budget behind `results`, or else the largest measured change."""
    settings, budget = results.attack_settings, get_budget(results)
    if budget is None:
        if results.perturbation is None:
            return "unknown epsilon"
        return f"measured L-infinity {format_levels(results.perturbation.max_linf)}"
    text = format_labelled_epsilon(budget.norm, budget.epsilon)
    is_grey = settings and all(model.channels == 1 for model in settings.models.values())
    if budget.norm == "l2" and is_grey:
        text += f" ({budget.epsilon / 3**0.5:.3g} in the grey channel)"
    return text


def format_levels(fraction: float) -> str:
    """Format a fraction of the pixel range in 8-bit intensity levels, such as "8/255"."""
    return f"{fraction * 255:.0f}/255"


def format_perturbation(perturbation: Perturbation) -> dict[str, str]:
    """Format each statistic of `perturbation`, by its label."""
    psnr = perturbation.mean_psnr
    return {
        "max L-infinity": format_levels(perturbation.max_linf),
        "mean L2": f"{perturbation.mean_l2:.4g}",
        "mean PSNR": "infinite" if psnr is None else f"{psnr:.1f} dB",
    }


def describe_perturbation(perturbation: Perturbation, has_budget: bool) -> list[str]:
    """Describe a measured perturbation.

    Args:
        perturbation: The measurement.
        has_budget: Whether the images have a known budget.

    Returns:
        One sentence with the statistics, and a warning if they are zero, or large and unbounded.
    """
    statistics = ", ".join(map(" ".join, format_perturbation(perturbation).items()))
    lines = [f"Measured perturbation: {statistics}."]
    if perturbation.max_linf == 0:
        lines.append("Warning: every adversarial image is identical to its clean image.")
    elif not has_budget and perturbation.max_linf > MAX_USUAL_LINF:
        lines.append(
            f"Warning: pixels change by up to {format_levels(perturbation.max_linf)}, more than "
            f"the usual {format_levels(MAX_USUAL_LINF)}. Pass --epsilon to check a budget."
        )
    return lines


def format_attack_name(results: EvaluationResults) -> str | None:
    """Return the name given to the attack, or its method and base, or None if it is unknown."""
    if results.name or not (settings := results.attack_settings):
        return results.name
    return " on ".join(filter(None, (settings.method, get_base_attack(results))))


def get_base_attack(results: EvaluationResults) -> str:
    """Return the base attack, or "" if the method has none or is unknown."""
    if not (settings := results.attack_settings):
        return ""
    disabled = METHOD_OPTIONS.get(settings.method, MethodOptions)().get_disabled_options()
    return "" if "base" in disabled else settings.base


def list_qualifiers(results: EvaluationResults) -> list[str]:
    """List the conditions that affect how `results` must be read, such as "untuned"."""
    settings, attack = results.attack_settings, results.attack
    tuning = attack.parameters.settings if attack and attack.parameters else None
    qualifiers = {
        "targeted": is_targeted(results),
        "untuned": attack and attack.tuning == "untuned",
        "model-labelled": results.labels == "model-labelled",
        "ignore_labels": settings and settings.ignore_labels,
    }
    if settings and tuning and (tuning.norm, tuning.epsilon) != (settings.norm, settings.epsilon):
        qualifiers[f"tuned at {format_labelled_epsilon(tuning.norm, tuning.epsilon)}"] = True
    qualifiers |= dict.fromkeys(results.qualifiers, True)
    return [qualifier for qualifier, applies in qualifiers.items() if applies]


def format_images(results: EvaluationResults) -> str:
    """Return the number of images and their stored size."""
    metrics = next(iter(results.targets.values()))
    size = results.size or (results.attack_settings and results.attack_settings.size)
    count = metrics.n + metrics.n_in_target_class + metrics.n_unchanged
    return f"{count} images" + (f" of {format_size(size)}" if size else "")


def format_title(results: EvaluationResults) -> str:
    """Describe the attack, the perturbation budget and the images of `results` in one line."""
    attack = format_attack_name(results) or "unnamed attack"
    return ", ".join(
        [attack, format_run_budget(results), format_images(results), *list_qualifiers(results)]
    )


def list_exclusions(metrics: TargetMetrics) -> list[str]:
    """List how many images each cause excludes from the rates in `metrics`."""
    counts = {
        "already in the target class": metrics.n_in_target_class,
        "unchanged by the attack": metrics.n_unchanged,
    }
    return [f"{count} {reason}" for reason, count in counts.items() if count]


def format_results(results: EvaluationResults) -> str:
    """Summarise one evaluation.

    Args:
        results: The evaluation's results.

    Returns:
        A title, the surrogates' metrics and a table of each target model's metrics.
    """
    rows = [["target model", "clean accuracy %", "ASR %", "95% interval", "ASR on correct %"]]
    footnotes = []
    for name, metrics in results.targets.items():
        rates = map(format_percent, (metrics.clean_accuracy, metrics.asr))
        row = [name + " (white-box)" * metrics.white_box, *rates, format_interval(metrics)]
        rows.append([*row, format_percent(metrics.asr_on_correct)])
        if exclusions := list_exclusions(metrics):
            footnotes.append(f"Images excluded from the rates of {name}: {', '.join(exclusions)}.")
    has_several_groups = len(results.groups) > 2
    for group, rate in results.groups.items():
        if len(results.targets) > 1 and (has_several_groups or group == "all"):
            title = f"black-box mean, {GROUP_LABELS[group]}"
            rows.append([title, "", format_percent(rate.asr), format_interval(rate), ""])
    surrogates = [
        f"Surrogate {name}: clean accuracy {format_percent(metrics.clean_accuracy)}%, "
        f"white-box ASR {format_percent(metrics.white_box_success)}%."
        for name, metrics in (results.attack.surrogates if results.attack else {}).items()
    ]
    header = ["", format_title(results), *_describe_measurement(results), *surrogates]
    return "\n".join([*header, format_plain(rows), *footnotes])


def _describe_measurement(results: EvaluationResults) -> list[str]:
    if results.perturbation is None:
        return []
    return describe_perturbation(results.perturbation, has_budget=get_budget(results) is not None)


def describe_budget_difference(first: EvaluationResults, second: EvaluationResults) -> list[str]:
    """Return a sentence if the runs are not known to have the same budget, and otherwise none."""
    budgets, limits = [get_budget(first), get_budget(second)], []
    for results, budget in zip((first, second), budgets, strict=True):
        if budget is None and results.perturbation:
            budget = Budget(norm="linf", epsilon=results.perturbation.max_linf)
        limits.append(budget)
    if limits[0] and limits[0] == limits[1]:
        return []
    sizes = f"{format_run_budget(first)} and {format_run_budget(second)}"
    if all(budgets):
        return [f"The budgets differ: {sizes}."]
    return [
        f"Warning: the perturbations do not share a budget: {sizes}. A larger one succeeds more "
        "often, so this does not show which method is stronger."
    ]


def find_incompatibility(first: EvaluationResults, second: EvaluationResults) -> str | None:
    """Return what prevents pairing `first` with `second`, or None if they are comparable."""
    if not first.images or first.images != second.images:
        return "images or labels"
    if first.pixels and second.pixels:
        same_pixels = first.pixels == second.pixels
        same_goal = first.target_classes == second.target_classes
    else:  # format 1 records their provenance instead of checksums
        sources, goals = zip(*map(_get_provenance, (first, second)), strict=True)
        same_pixels, same_goal = sources[0] == sources[1], goals[0] == goals[1]
    if not same_pixels:
        return "clean images or stored sizes"
    return None if same_goal else "goals (untargeted, or their target classes)"


def _get_provenance(results: EvaluationResults) -> tuple[object, object]:
    attack, clean = results.attack_settings, results.settings and results.settings.clean
    if attack is None:
        return (clean, None), (is_targeted(results), None)
    return (clean, (attack.size, attack.crop)), (attack.targeted, attack.target_class)


def format_difference(first: EvaluationResults, second: EvaluationResults) -> str:
    """Tabulate the paired ASR difference of two runs. Incomparable runs raise `InputError`.

    Args:
        first: One run's results.
        second: The results to subtract.

    Returns:
        Both titles, and one row for each common target model and for the black-box mean.
    """
    if cause := find_incompatibility(first, second):
        raise InputError(f"The two runs have different {cause}, so they cannot be paired.")
    common_targets = [name for name in first.targets if name in second.targets]
    if not common_targets:
        raise InputError("The two runs have no target model in common.")
    black_box = [
        name
        for name in common_targets
        if not any(run.targets[name].white_box for run in (first, second))
    ]
    groups = {name + " (white-box)" * (name not in black_box): [name] for name in common_targets}
    if black_box:
        groups["black-box mean"] = black_box
    rows = [["target model", "first ASR %", "second ASR %", "difference", "95% interval"]]
    for title, names in groups.items():
        successes = [
            decode_successes([run.targets[name] for name in names]) for run in (first, second)
        ]
        is_excluded = successes[0].mask | successes[1].mask
        first_means, second_means = (
            np.ma.array(run, mask=is_excluded).mean(0).compressed() for run in successes
        )
        if len(first_means) == 0:
            continue
        difference = compute_paired_difference(first_means, second_means)
        mean, lower, upper = (f"{100 * value:+.1f}" for value in difference)
        rates = map(format_percent, (first_means.mean(), second_means.mean()))
        rows.append([title, *rates, mean, f"{lower} to {upper}"])
    lines = []
    for position, results in {"first": first, "second": second}.items():
        lines.append(f"{position}: {format_title(results)}")
        lines += [f"  {line}" for line in _describe_measurement(results)]
    return "\n".join([*lines, format_plain(rows), *describe_budget_difference(first, second)])
