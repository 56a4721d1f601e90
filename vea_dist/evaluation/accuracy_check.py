"""Detect a clean accuracy near chance, which nearly always indicates a misconfiguration."""

from collections import Counter

import numpy as np

from vea_dist.evaluation.intervals import compute_wilson_interval

MIN_SAMPLE_COUNT = 5  # with fewer images, a working model can misclassify them all
MAX_ORDER_CHECK_CLASSES = 100
MAX_REORDERING_GAIN = 0.3


def is_clearly_above_chance(labels: list[int], predictions: list[int], class_count: int) -> bool:
    """Test whether the accuracy's 95% interval is above the near-chance threshold.

    Args:
        labels: The true classes, length N.
        predictions: The predicted classes, length N.
        class_count: The model's class count.

    Returns:
        True if the interval's lower bound is above it and there are several classes.
    """
    is_correct = np.equal(labels, predictions)
    lower_bound, _ = compute_wilson_interval(float(is_correct.mean()), is_correct.size)
    # On images of one class, a model that always predicts it would pass.
    has_several_classes = len(set(labels)) > 1
    # A permutation of a few classes often has fixed points, which count as correct.
    minimum = 0.5 if class_count <= MAX_ORDER_CHECK_CLASSES else 0
    threshold = max(minimum, _compute_threshold(labels, predictions, class_count))
    return has_several_classes and lower_bound > threshold


def diagnose_low_accuracy(
    labels: list[int], predictions: list[int], class_count: int
) -> str | None:
    """Explain an accuracy that is near chance.

    Args:
        labels: The true classes, length N.
        predictions: The predicted classes, length N.
        class_count: The model's class count.

    Returns:
        A message to follow the model's name, or None if the accuracy is not near chance.
    """
    errors = np.subtract(predictions, labels)
    accuracy = (errors == 0).mean()
    if errors.size < MIN_SAMPLE_COUNT:
        return None
    if accuracy > _compute_threshold(labels, predictions, class_count):
        reordered = _compute_reordered_accuracy(labels, predictions)
        if reordered - accuracy <= MAX_REORDERING_GAIN:
            return None
        return (
            f"has an accuracy of {accuracy:.1%} on {errors.size} clean images, but {reordered:.1%} "
            f"with its classes in another order. Check the class list. "
            f"To use it anyway: --allow-chance."
        )
    shifted = max((errors == shift).mean() for shift in (-1, 1))
    evidence = f" (shifted by one, they give {shifted:.0%})" if shifted > accuracy else ""
    return (
        f"has an accuracy of {accuracy:.1%} on {errors.size} clean images, which is near chance. "
        f"Likely causes: labels off by one{evidence}; a missing checkpoint or class_offset; "
        f"classes in another order; the wrong mean, std or size. "
        f"To use it anyway: --allow-chance."
    )


def _compute_reordered_accuracy(labels: list[int], predictions: list[int]) -> float:
    """Return the accuracy after renaming the classes that are confused in most of their images."""
    pairs = Counter(zip(labels, predictions, strict=True))
    label_counts, prediction_counts = Counter(labels), Counter(predictions)
    renamed = {
        prediction: label
        for (label, prediction), count in pairs.items()
        if count >= 3 and count > 2 / 3 * max(label_counts[label], prediction_counts[prediction])
    }
    return float(np.equal(labels, [renamed.get(index, index) for index in predictions]).mean())


def _compute_threshold(labels: list[int], predictions: list[int], class_count: int) -> float:
    """Return the accuracy that is a tenth of the way from chance to 100%."""
    classes, counts = np.unique(labels, return_counts=True)
    chance = 1 / class_count
    if len(classes) > 1:  # the accuracy of the same predictions, shuffled among the images
        frequencies = np.equal.outer(classes, predictions).mean(1)
        chance = max(chance, float(frequencies @ counts / counts.sum()))
    return chance + (1 - chance) / 10
