"""The table of a target's weakest classes."""

from dataclasses import dataclass

from vea_dist.epsilon import format_budget
from vea_dist.report.audit_text import (
    format_count,
    format_percent,
    select_headline_index,
)
from vea_dist.storage.audit_schemas import ClassMetrics, TargetAudit

MAX_CLASS_COUNT = 5
MIN_IMAGES_PER_CLASS = 5  # with fewer, a class's accuracy is mostly chance
_HEADER = ["class", "images", "clean", "transfer", "worst case"]


@dataclass(frozen=True)
class ClassTable:
    caption: str
    rows: list[list[str]]  # the first is the header; empty if there is no class to list


def build_class_table(norm: str, target: TargetAudit) -> ClassTable:
    """Rank the classes by accuracy or, if most images are in small classes, by new errors."""
    index = select_headline_index(norm, target)
    budget = format_budget(norm, target.epsilons[index].epsilon)
    large_classes = [entry for entry in target.classes if entry.n >= MIN_IMAGES_PER_CLASS]
    is_rankable = 2 * sum(entry.n for entry in large_classes) >= target.n
    if is_rankable:
        classes = sorted(large_classes, key=lambda entry: _get_accuracy_key(entry, index))
        caption = f"Accuracy at {budget}, lowest worst case first, then lowest under transfer."
        if omitted_count := len(target.classes) - len(large_classes):
            caption += (
                f" Omitted: {format_count(omitted_count, 'class', 'classes')} "
                f"with fewer than {MIN_IMAGES_PER_CLASS} images."
            )
    else:
        affected = [entry for entry in target.classes if any(_count_new_errors(entry))]
        classes = sorted(affected, key=_count_new_errors, reverse=True)
        caption = (
            f"With {format_count(target.n)} in "
            f"{format_count(len(target.classes), 'class', 'classes')}, "
            "there are too few images per class for a ranking. "
        ) + (
            f"These classes lost the most images; the counts are of correct images at {budget}."
            if classes
            else "No class lost an image to an attack."
        )
    rows = [_format_row(entry, index, is_rankable) for entry in classes[:MAX_CLASS_COUNT]]
    return ClassTable(caption, [_HEADER, *rows] if rows else [])


def _get_accuracy_key(entry: ClassMetrics, index: int) -> tuple[float, ...]:
    """Return a sort key that still separates classes whose worst cases are all 0."""
    robust, transfer = entry.robust_accuracies, entry.transfer_accuracies
    return robust[index], transfer[index], sum(transfer), sum(robust), -entry.n


def _count_new_errors(entry: ClassMetrics) -> tuple[int, ...]:
    """Count the correct images lost to transfer, and to any attack, summed over the epsilons."""
    return tuple(
        round(entry.n * sum(entry.clean_accuracy - accuracy for accuracy in accuracies))
        for accuracies in (entry.transfer_accuracies, entry.robust_accuracies)
    )


def _format_row(entry: ClassMetrics, index: int, in_percent: bool) -> list[str]:
    values = entry.clean_accuracy, entry.transfer_accuracies[index], entry.robust_accuracies[index]
    cells = [format_percent(value) if in_percent else f"{value * entry.n:.0f}" for value in values]
    return [entry.name, str(entry.n), *cells]
