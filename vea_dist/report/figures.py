"""The report's figures. A figure is omitted if it would show fewer than two values."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, ScalarFormatter

from vea_dist.report.console import GROUP_LABELS
from vea_dist.report.runs import (
    SETTINGS,
    ReportRun,
    list_targets,
    merge_seeds,
    select_surrogate_runs,
    split_comparable_runs,
)
from vea_dist.tuning.journal import get_best_trial

STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a name is literal
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}
SWEPT_SETTINGS = ("b", "loop", "q", "epsilon", "steps", "passes")
SUMMARY_FIGURES = ("transfer", "matrix")  # the others are research detail
MARKERS = "osD^v"


@dataclass
class RenderedFigure:
    """A figure as PNG bytes, with its name and title."""

    name: str  # the file's base name
    title: str
    png: bytes
    is_detail: bool = True


def render_figures(runs: list[ReportRun]) -> Iterator[RenderedFigure]:
    """Plot every figure for which the runs have data.

    Args:
        runs: The runs, in display order.

    Returns:
        The figures of each set of comparable runs.
    """
    plots: dict[str, tuple[str, Callable[[list[ReportRun]], Figure | None]]] = {
        "transfer": ("Transfer attack success rate (ASR)", _plot_transfer_matrix),
        "matrix": ("ASR by surrogate and target model", _plot_surrogate_matrix),
        "compute": ("ASR by compute cost", _plot_asr_by_passes),
        "losses": ("Surrogate loss curves", _plot_loss_curves),
        "sweeps": ("Hyperparameter sweeps", _plot_sweeps),
        "search": ("Tuning trials", _plot_tuning_trials),
    }
    for section, (name, (title, plot)) in product(split_comparable_runs(runs), plots.items()):
        buffer = io.BytesIO()
        # Ignore missing-glyph warnings: the tables show every name correctly.
        with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
            if (figure := plot(section.runs)) is None:
                continue
            figure.savefig(buffer, format="png", dpi=120)
        yield RenderedFigure(
            name + section.file_suffix,
            title + section.title_suffix,
            buffer.getvalue(),
            is_detail=name not in SUMMARY_FIGURES,
        )


def _create_panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure((max(3.4 * columns, 5), 2.8 * rows + 0.5), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _add_legend(figure: Figure, loc: Any = "outside lower center", ncols: int = 1) -> None:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    figure.legend(lines.values(), lines, loc=loc, ncols=ncols)


def _plot_transfer_matrix(runs: list[ReportRun]) -> Figure | None:
    runs = merge_seeds(runs)
    figure = _plot_heat_map(runs, [run.format_title() for run in runs])
    surrogates = {" + ".join(run.get_setting("surrogates") or []) for run in runs}
    if figure and len(surrogates) == 1 and all(surrogates):
        figure.suptitle(textwrap.fill(f"Surrogates: {surrogates.pop()}", 100), size=9)
    return figure


def _plot_surrogate_matrix(runs: list[ReportRun]) -> Figure | None:
    runs = select_surrogate_runs(merge_seeds(runs))
    attacks = [run.format_title("surrogates") for run in runs]
    is_one_attack = len(set(attacks)) == 1
    labels = [
        " + ".join(run.get_setting("surrogates")) + ("" if is_one_attack else f" ({attack})")
        for run, attack in zip(runs, attacks, strict=True)
    ]
    if figure := _plot_heat_map(runs, labels):
        figure.axes[0].set(xlabel="target model", ylabel="surrogates")
        if is_one_attack:
            figure.suptitle(textwrap.fill(attacks[0], 100), size=9)
    return figure


def _plot_heat_map(runs: list[ReportRun], labels: list[str]) -> Figure | None:
    targets = list_targets(runs)
    if len(runs) * len(targets) < 2:
        return None
    figure = Figure((6 + 0.7 * len(targets), 2 + 0.34 * len(runs)), layout="constrained")
    axes = figure.add_subplot()
    rates = [
        [100 * fmean(run.list_target_rates(name) or [np.nan]) for name in targets] for run in runs
    ]
    image = axes.imshow(rates, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    for (row, column), value in np.ndenumerate(np.array(rates)):
        if not np.isnan(value):
            text = f"{value:.0f}{'*' * runs[row].is_white_box(targets[column])}"
            colour = "white" if value > 55 else "black"
            axes.text(column, row, text, ha="center", va="center", color=colour)
    axes.set_xticks(range(len(targets)), targets, rotation=25, ha="right")
    axes.set_yticks(range(len(runs)), [textwrap.fill(label, 60) for label in labels])
    figure.colorbar(image, label="ASR % (* white-box)")
    return figure


def _plot_asr_by_passes(runs: list[ReportRun]) -> Figure | None:
    lines = defaultdict(list)
    for run in merge_seeds(runs):
        attack, asr = run.results.attack, run.get_asr_percent()
        # A custom method may make no passes, which a logarithmic axis cannot show.
        if attack and attack.cost and attack.cost.forwards and asr is not None:
            # A pass is one forward and one backward pass, which cost about the same.
            passes = (attack.cost.passes + attack.cost.forwards) / 2
            lines[run.format_title("passes", "steps", "loop")].append((passes, asr))
    if sum(map(len, lines.values())) < 2:
        return None
    figure = Figure((8.5, max(4, 0.2 * len(lines))), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="passes per surrogate", ylabel="mean black-box ASR %"
    )
    for index, (title, points) in enumerate(lines.items()):
        marker, label = MARKERS[index // 10 % 5], textwrap.fill(title, 50)
        axes.plot(*zip(*sorted(points), strict=True), marker=marker, label=label)
    axes.set_xticks(sorted({round(passes) for points in lines.values() for passes, _ in points}))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="y", alpha=0.3)
    _add_legend(figure, loc="outside right upper")
    return figure


def _plot_loss_curves(runs: list[ReportRun]) -> Figure | None:
    attacks = ((run, attack) for run in runs if (attack := run.results.attack))
    curves = [
        (run, attack.losses)
        for run, attack in attacks
        if any(len(curve) > 1 for curve in attack.losses.values())
    ]
    if not curves:
        return None
    surrogates = list(dict.fromkeys(name for _, losses in curves for name in losses))
    figure, panels = _create_panels(len(curves))
    for axes, (run, losses) in zip(panels, curves, strict=True):
        for name, curve in losses.items():
            axes.plot(range(1, len(curve) + 1), curve, f"C{surrogates.index(name)}", label=name)
        axes.set(xlabel="step", ylabel="cross-entropy")
        axes.set_title(textwrap.fill(run.format_title(), 45), size=9)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _add_legend(figure, ncols=2)
    return figure


def _plot_sweeps(runs: list[ReportRun]) -> Figure | None:
    """Plot one panel for each setting that varies while all others are fixed."""
    sweeps = defaultdict(list)
    runs = [run for run in merge_seeds(runs) if run.results.groups]
    for name in SWEPT_SETTINGS:
        families = defaultdict(list)
        for run in runs:
            fixed_settings = [
                run.get_setting(other) for other in SETTINGS if other not in (name, "seed")
            ]
            attacks = (results.attack_settings for results in run.replicates)
            fixed_settings.append(sorted(attack.seed for attack in attacks if attack))
            families[repr([fixed_settings, run.results.name])].append(run)
        for family in families.values():
            if len({run.get_setting(name) for run in family}) > 1:
                sweeps[name].append(sorted(family, key=lambda run: run.get_setting(name)))
    if not sweeps:
        return None
    figure, panels = _create_panels(len(sweeps))
    colours: dict[str, str] = {}
    for axes, (name, swept_families) in zip(panels, sweeps.items(), strict=True):
        for family in swept_families:
            title = family[0].format_title(*SWEPT_SETTINGS)
            colour = colours.setdefault(title, f"C{len(colours)}")
            for group, style in (("vit", "o-"), ("cnn", "s--")):
                if group in family[0].results.groups:
                    values = [run.get_setting(name) for run in family]
                    rates = np.array([run.get_asr_percent(group) for run in family], dtype=float)
                    label = f"{title}: {GROUP_LABELS[group]}"
                    axes.plot(values, rates, style, color=colour, label=label)
        axes.set(xlabel=name, ylabel="mean black-box ASR %")
    _add_legend(figure, ncols=2)
    return figure


def _plot_tuning_trials(runs: list[ReportRun]) -> Figure | None:
    attacks = filter(None, (run.results.attack for run in runs))
    tuned = [attack.parameters for attack in attacks if attack.parameters]
    distinct = [tuning for index, tuning in enumerate(tuned) if tuning not in tuned[:index]]
    searches = {
        (name + f", tuning {number}" * (len(distinct) > 1), strategy, parameter): trials
        for number, parameters in enumerate(distinct, start=1)
        for name, strategies in parameters.search.items()
        for strategy, trials in strategies.items()
        for parameter in (trials[0].values if len(trials) > 1 else ())
    }
    if not searches:
        return None
    figure, panels = _create_panels(len(searches), columns=4)
    for axes, ((name, strategy, parameter), trials) in zip(panels, searches.items(), strict=True):
        best = get_best_trial(trials)
        for points, style, label in ((trials, "C0o", "trial"), ([best], "C1*", "best trial")):
            values = [trial.values[parameter] for trial in points]
            rates = [100 * trial.success for trial in points]
            axes.plot(values, rates, style, label=label, ms=4 + 8 * (len(points) == 1))
        axes.set(xlabel=f"{strategy}: {parameter}", ylabel="transfer ASR %", xlim=(-0.03, 1.03))
        axes.set_title(name, size=8)
    _add_legend(figure, ncols=2)
    return figure
