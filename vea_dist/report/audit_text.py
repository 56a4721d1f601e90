"""The sentences and the accuracy table that an audit's page and terminal output share."""

from vea_dist.epsilon import format_budget, format_epsilon
from vea_dist.storage.audit_schemas import AuditResults, EpsilonMetrics, TargetAudit

HEADLINE_EPSILON = 8 / 255  # the customary L-infinity budget
ATTACK_LABELS = {"noise": "noise", "transfer": "transfer", "white_box": "white-box"}
ACCURACY_HEADER = ("epsilon", *ATTACK_LABELS.values(), "worst case", "95% interval")

_QUALIFIER_EXPLANATIONS = {
    "random weights": "this is a dry run, and shows nothing about the real model",
    "allow_chance": "the check that a model's clean accuracy is above chance was turned off",
    "ignore_labels": "the surrogates' own predictions were attacked, not the labels",
    "only_correct": "only images that every model gets right were kept, so clean accuracy is 100%",
    "target among the surrogates": "the transfer attack on that target is a white-box attack",
    "not repeatable": "a model has no deterministic backward pass, so a rerun can differ slightly",
    "model-labelled": (
        "the labels are a model's predictions, so the percentages measure agreement with them, "
        "and show nothing about the real accuracy"
    ),
}


def format_percent(fraction: float | None, decimal_count: int = 0) -> str:
    """Format `fraction` in percent, with more decimals if it would round to 0% or 100%."""
    if fraction is None:
        return "n/a"
    percent = round(100 * fraction, 9)  # an interval's end can miss 0 or 1 by a rounding error
    while 0 < percent < 100 and round(percent, decimal_count) in (0, 100):
        decimal_count += 1
    return f"{abs(percent):.{decimal_count}f}%"


def format_interval(metrics: EpsilonMetrics, decimal_count: int = 0) -> str:
    """Format the confidence interval of the robust accuracy."""
    low, high = metrics.robust_accuracy_interval
    return f"{format_percent(low, decimal_count)} to {format_percent(high, decimal_count)}"


def format_count(count: int, singular: str = "image", plural: str = "images") -> str:
    """Format `count` with its noun."""
    return f"{count:,} {singular if count == 1 else plural}"


def select_headline_index(norm: str, target: TargetAudit) -> int:
    """Return the index of the epsilon nearest to 8/255, or under `l2` of the upper median."""
    if norm == "l2":
        return len(target.epsilons) // 2
    distances = [round(abs(metrics.epsilon - HEADLINE_EPSILON), 9) for metrics in target.epsilons]
    return distances.index(min(distances))


def format_headline(norm: str, target: TargetAudit) -> str:
    """Return a clause such as "accuracy falls from 92% to 33% at 8/255"."""
    metrics = target.epsilons[select_headline_index(norm, target)]
    change = _format_change(target.clean_accuracy, metrics.robust_accuracy)
    return f"accuracy {change} at {format_budget(norm, metrics.epsilon)}"


def format_worst_case(norm: str, target: TargetAudit) -> str:
    """Return the sentence that follows the headline: the attacker's access, and the interval."""
    metrics = target.epsilons[select_headline_index(norm, target)]
    access = (
        "of noise and transfer, since the model has no gradient for a white-box attack"
        if metrics.white_box_accuracy is None
        else "for an attacker who has the model's weights"
    )
    return (
        f"That is the worst case {access} "
        f"(95% interval {format_interval(metrics)}, {format_count(target.n)})."
    )


def format_transfer_result(norm: str, target: TargetAudit) -> str:
    """Return a sentence on the transfer attack alone, at the headline's epsilon."""
    metrics = target.epsilons[select_headline_index(norm, target)]
    return (
        "Under the transfer attack alone, which needs no access to the model, "
        f"accuracy {_format_change(target.clean_accuracy, metrics.transfer_accuracy)}."
    )


def _format_change(clean_accuracy: float, attacked_accuracy: float) -> str:
    if attacked_accuracy >= clean_accuracy:
        return f"stays at {format_percent(clean_accuracy)}"
    for decimal_count in range(5):  # never "falls from 92% to 92%"
        before = format_percent(clean_accuracy, decimal_count)
        after = format_percent(attacked_accuracy, decimal_count)
        if before != after:
            break
    return f"falls from {before} to {after}"


def list_qualifier_sentences(results: AuditResults) -> list[str]:
    """List a sentence for each condition that limits what `results` show."""
    qualifiers = [*results.qualifiers, *["model-labelled"] * (results.labels != "given")]
    return [
        f"{qualifier if '_' in qualifier else qualifier[:1].upper() + qualifier[1:]}: "
        f"{_QUALIFIER_EXPLANATIONS.get(qualifier, 'the results hold under this condition only')}."
        for qualifier in dict.fromkeys(qualifiers)
    ]


def format_threat_model(results: AuditResults) -> str:
    """Describe the attacker's goal and budget in one sentence, at the headline's epsilon."""
    target = next(iter(results.targets.values()))  # all targets have the same epsilons
    epsilon = target.epsilons[select_headline_index(results.norm, target)].epsilon
    change = (
        "each colour value of each pixel by at most epsilon: "
        f"{format_epsilon('linf', epsilon)} is {format_percent(epsilon)} of the range "
        "from black to white"
        if results.norm == "linf"
        else "its pixels by a total (L2) distance of at most epsilon, "
        "with colour values from 0 to 1"
    )
    return (
        "The attacker wants any wrong answer, and may edit the image before the model sees it, "
        f"changing {change}."
    )


def list_accuracy_rows(norm: str, target: TargetAudit) -> list[list[str]]:
    """List the cells under `ACCURACY_HEADER`: the clean images, then each epsilon."""
    clean = format_percent(target.clean_accuracy, 1)
    has_gradient = any(metrics.white_box_accuracy is not None for metrics in target.epsilons)
    return [
        ["clean", clean, clean, clean if has_gradient else "n/a", clean, ""],
        *(
            [
                format_epsilon(norm, metrics.epsilon),
                format_percent(metrics.noise_accuracy, 1),
                format_percent(metrics.transfer_accuracy, 1),
                format_percent(metrics.white_box_accuracy, 1),
                format_percent(metrics.robust_accuracy, 1),
                format_interval(metrics, 1),
            ]
            for metrics in target.epsilons
        ),
    ]
