"""Checks on an audit itself (Pintor et al., 2022), and its release gate."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from vea_dist.epsilon import format_budget
from vea_dist.evaluation.intervals import compute_paired_difference, compute_wilson_interval
from vea_dist.evaluation.robustness import RobustnessCurves
from vea_dist.storage.audit_schemas import Gate, TargetAudit

# Fractions of the images on which a working attack fails by chance.
MAX_MISSED_FRACTION, MAX_UNCONVERGED_FRACTION = 0.01, 0.02
MIN_SURROGATE_SUCCESS = 0.5
MIN_IMAGE_COUNT, MAX_INTERVAL_WIDTH = 30, 0.2  # 100 images always meet both


def list_warnings(curves: RobustnessCurves, norm: str, epsilons: Sequence[float]) -> list[str]:
    """Return a sentence for each sign that `curves` overstate the target's robustness."""
    budgets = {epsilon: format_budget(norm, epsilon) for epsilon in epsilons}
    return [
        *_check_transfer(curves),
        *_check_gradients(curves, budgets),
        *_check_convergence(curves, budgets),
        *_check_image_count(curves),
    ]


def _check_transfer(curves: RobustnessCurves) -> Iterator[str]:
    noise, transfer = (
        np.array(curves.correct_masks[kind], float) for kind in ("noise", "transfer")
    )
    lower_bounds = [
        compute_paired_difference(*pair)[1] for pair in zip(noise, transfer, strict=True)
    ]
    if transfer[-1].any() and max(lower_bounds) <= 0:
        yield (
            "The transfer attack did no better than random noise, within the sampling error, so it "
            "is no evidence of robustness. Try surrogates that are more like the target."
        )
    if (success := curves.surrogate_success) is not None and success < MIN_SURROGATE_SUCCESS:
        yield (
            f"The transfer attack did not fool its own surrogates: it succeeded on {success:.0%} "
            f"of the images at best. Use other surrogates, more passes or a larger epsilon."
        )


def _check_gradients(curves: RobustnessCurves, budgets: Mapping[float, str]) -> Iterator[str]:
    image_count = len(curves.is_correct)
    consequence = "masked gradients: a stronger attack may succeed on more images."
    if "white_box" not in curves.correct_masks:
        yield f"The model gives no gradient, so no white-box attack ran. That means {consequence}"
        return
    if (count := curves.zero_gradient_count) > MAX_MISSED_FRACTION * image_count:
        yield f"The model gives no gradient for {count} of the images. That means {consequence}"
        return
    counts = {kind: np.sum(masks, 1) for kind, masks in curves.correct_masks.items()}
    for kind, name in (("transfer", "transfer attack"), ("noise", "random noise")):
        excess = counts["white_box"] - counts[kind]  # type: ignore[index]
        if excess.max() > MAX_MISSED_FRACTION * image_count:
            budget = list(budgets.values())[excess.argmax()]
            yield (
                f"The {name} did better than the white-box attack at {budget}, by {excess.max()} "
                f"of {image_count} images. That means {consequence}"
            )
            return


def _check_convergence(curves: RobustnessCurves, budgets: Mapping[float, str]) -> Iterator[str]:
    counts = curves.unconverged_counts
    if counts and max(counts.values()) > max(1, MAX_UNCONVERGED_FRACTION * len(curves.is_correct)):
        epsilon = max(counts, key=counts.__getitem__)
        yield (
            f"The white-box attack has not converged: at {budgets[epsilon]}, the logit margin was "
            f"still rising on {counts[epsilon]} images at the last step. Increase steps."
        )


def _check_image_count(curves: RobustnessCurves) -> Iterator[str]:
    image_count = len(curves.is_correct)
    accuracies = curves.get_robust_mask().mean(1)
    intervals = [compute_wilson_interval(accuracy, image_count) for accuracy in accuracies]
    width = np.ptp(intervals, 1).max()
    if image_count < MIN_IMAGE_COUNT or width > MAX_INTERVAL_WIDTH:
        yield (
            f"There are too few images: with {image_count}, a 95% interval is up to "
            f"{100 * width:.0f} points wide. Use 100 or more."
        )


def decide_gate(
    targets: Mapping[str, TargetAudit], norm: str, minimum: float, is_dry_run: bool
) -> Gate:
    """Pass only if each interval's lower end reaches `minimum`, and no model has random weights."""
    if is_dry_run:
        reason = "A dry run with random weights shows nothing about the real model."
        return Gate(min_robust_accuracy=minimum, outcome="inconclusive", reason=reason)
    # Robust accuracy never rises with epsilon, so the largest one decides.
    name, metrics = min(
        ((name, target.epsilons[-1]) for name, target in targets.items()),
        key=lambda pair: pair[1].robust_accuracy,
    )
    low, high = metrics.robust_accuracy_interval
    finding = (
        f"The lowest robust accuracy, of {name} at {format_budget(norm, metrics.epsilon)}, is "
        f"{metrics.robust_accuracy:.1%} (95% interval {low:.1%} to {high:.1%})"
    )
    required = f"the required {100 * minimum:g}%"
    if low >= minimum:
        caveat = " Read the warnings." * any(target.warnings for target in targets.values())
        reason = f"{finding}, which reaches {required}.{caveat}"
        return Gate(min_robust_accuracy=minimum, outcome="pass", reason=reason)
    if high < minimum:
        reason = f"{finding}, below {required}."
        return Gate(min_robust_accuracy=minimum, outcome="fail", reason=reason)
    reason = f"{finding}. The interval contains {required}, so more images are needed."
    return Gate(min_robust_accuracy=minimum, outcome="inconclusive", reason=reason)
