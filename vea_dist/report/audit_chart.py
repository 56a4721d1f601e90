"""The SVG coordinates of a chart of accuracy against epsilon. `audit.jinja` draws them."""

from dataclasses import dataclass

from vea_dist.epsilon import format_epsilon
from vea_dist.storage.audit_schemas import TargetAudit

LEFT, RIGHT, TOP, BOTTOM = 42, 338, 10, 170  # the plot area, in the template's 360x212 view box
TICK_CHARACTER_WIDTH = 7

Point = tuple[float, float]


@dataclass(frozen=True)
class AccuracyChart:
    series: dict[str, list[Point]]  # by CSS class, in drawing order
    interval: list[Point]  # a polygon
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]
    x_range: tuple[float, float] = (LEFT, RIGHT)


def build_accuracy_chart(norm: str, target: TargetAudit) -> AccuracyChart | None:
    """Lay out the curves from the clean accuracy at epsilon 0; None for a single epsilon."""
    rows = target.epsilons
    if len(rows) < 2:
        return None
    epsilons = [0, *(row.epsilon for row in rows)]
    xs = [round(LEFT + (RIGHT - LEFT) * epsilon / epsilons[-1], 1) for epsilon in epsilons]

    def list_points(accuracies: list[float | None]) -> list[Point]:
        pairs = zip(xs, [target.clean_accuracy, *accuracies], strict=True)
        return [(x, _compute_y(accuracy)) for x, accuracy in pairs if accuracy is not None]

    series = {
        "robust": list_points([row.robust_accuracy for row in rows]),
        "noise": list_points([row.noise_accuracy for row in rows]),
        "transfer": list_points([row.transfer_accuracy for row in rows]),
        "white_box": list_points([row.white_box_accuracy for row in rows]),
    }
    lower = list_points([row.robust_accuracy_interval[0] for row in rows])
    upper = list_points([row.robust_accuracy_interval[1] for row in rows])
    labels = [format_epsilon(norm, epsilon).removesuffix("/255") for epsilon in epsilons]
    return AccuracyChart(
        series={name: points for name, points in series.items() if len(points) > 1},
        interval=[*lower, *reversed(upper)],
        x_ticks=_drop_overlapping_ticks(dict(zip(xs, labels, strict=True))),
        y_ticks={_compute_y(percent / 100): f"{percent}%" for percent in range(0, 101, 25)},
    )


def _compute_y(accuracy: float) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * accuracy, 1)


def _drop_overlapping_ticks(ticks: dict[float, str]) -> dict[float, str]:
    kept, previous_end = {}, 0.0
    for x, label in ticks.items():
        half_width = TICK_CHARACTER_WIDTH * (len(label) + 0.5) / 2
        if x - half_width >= previous_end:
            kept[x], previous_end = label, x + half_width
    return kept
