"""The definition of a successful attack on one image."""

import numpy as np
from numpy.typing import NDArray

Vector = list[int] | NDArray


def score_images(
    labels: Vector,
    clean_predictions: Vector,
    adversarial_predictions: Vector,
    target_classes: Vector | None,
    is_unchanged: NDArray[np.bool_],
) -> np.ma.MaskedArray:
    """Determine on which images the attack succeeded.

    Args:
        labels: The true classes, shape (N,).
        clean_predictions: The predictions for the clean images, shape (N,).
        adversarial_predictions: The predictions for the adversarial images, shape (N,).
        target_classes: The target classes, shape (N,), or None for an untargeted attack.
        is_unchanged: Whether the attack could not change each image, shape (N,).

    Returns:
        Booleans, shape (N,). An image is masked if it is unchanged, or if its label or its clean
        prediction is already the target class.
    """
    if target_classes is None:
        return np.ma.array(np.not_equal(adversarial_predictions, labels), mask=is_unchanged)
    in_target_class = np.equal(labels, target_classes) | np.equal(clean_predictions, target_classes)
    successes = np.equal(adversarial_predictions, target_classes)
    return np.ma.array(successes, mask=in_target_class | is_unchanged)
