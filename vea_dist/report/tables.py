"""The contents of the report's tables, as rows of text."""

from dataclasses import dataclass, field, replace
from statistics import fmean, stdev

from vea_dist.evaluation.metrics import compute_success_rate, decode_successes
from vea_dist.report.console import (
    GROUP_LABELS,
    format_interval,
    format_percent,
    format_perturbation,
    format_run_budget,
    list_exclusions,
)
from vea_dist.report.runs import (
    ReportRun,
    list_targets,
    merge_seeds,
    select_surrogate_runs,
    split_comparable_runs,
)
from vea_dist.report.table_formats import CellIndex, format_latex
from vea_dist.storage.schemas import ComputeCost

WHITE_BOX_SUFFIX = " (white-box)"
ASR_CAPTION = "In % of all images. White-box target models were surrogates; the mean excludes them."
SEEDS_CAPTION = " Runs that differ only in seed show their mean ± sample standard deviation."


@dataclass
class ReportTable:
    """One table of the report.

    Args:
        name: The base name of its files.
        title: Its heading.
        caption: Its units and definitions.
        rows: The header, then the data rows.
        csv_columns: The stable CSV column name of each header that differs from it.
        is_detail: Whether it is research detail, which the page shows last.
        rates: The mean ASR in each cell that has one.
        white_box_cells: The cells whose target model was a surrogate.
    """

    name: str
    title: str
    caption: str
    rows: list[list[str]]
    csv_columns: dict[str, str] = field(default_factory=dict)
    is_detail: bool = True
    rates: dict[CellIndex, float] = field(default_factory=dict)
    white_box_cells: set[CellIndex] = field(default_factory=set)

    @property
    def csv_rows(self) -> list[list[str]]:
        """The rows, with the CSV column names as the header."""
        return [[self.csv_columns.get(cell, cell) for cell in self.rows[0]], *self.rows[1:]]

    def format_latex(self) -> str:
        """Return the LaTeX source, with each column's best ASR bold and white-box cells starred."""
        rows = [list(row) for row in self.rows]
        for row, column in self.white_box_cells:
            rows[row][column] = rows[row][column].removesuffix(WHITE_BOX_SUFFIX)
        return format_latex(rows, self._find_best_cells(), self.white_box_cells)

    def _find_best_cells(self) -> set[CellIndex]:
        """Return each column's highest ASR cells. Black-box cells outrank white-box cells."""
        best_cells: set[CellIndex] = set()
        for column in {column for _, column in self.rates}:
            ranks = {
                cell: (cell not in self.white_box_cells, float(format_percent(rate)))
                for cell, rate in self.rates.items()
                if cell[1] == column
            }
            if len(ranks) > 1:
                best_rank = max(ranks.values())
                best_cells |= {cell for cell, rank in ranks.items() if rank == best_rank}
        return best_cells


def build_tables(runs: list[ReportRun]) -> list[ReportTable]:
    """Build every table for which the runs have data.

    Args:
        runs: The runs, in display order.

    Returns:
        The ASR tables of each set of comparable runs, then the tables of all runs.
    """
    tables = [
        replace(table, name=table.name + file_suffix, title=table.title + title_suffix)
        for comparable, file_suffix, title_suffix in split_comparable_runs(runs)
        for table in (
            *(_build_asr_table(merge_seeds(comparable), group) for group in ("vit", "cnn")),
            _build_matrix_table(select_surrogate_runs(merge_seeds(comparable))),
            _build_details_table(comparable),
        )
        if table
    ]
    builders = _build_perturbation_table, _build_surrogate_table, _build_cost_table
    return [*tables, *filter(None, (build(runs) for build in builders))]


def _build_perturbation_table(runs: list[ReportRun]) -> ReportTable | None:
    measured = [
        {"run": run.format_title(), "budget": format_run_budget(run.results)}
        | format_perturbation(run.results.perturbation)
        for run in runs
        if run.results.perturbation
    ]
    if not measured:
        return None
    rows = [list(measured[0]), *(list(row.values()) for row in measured)]
    caption = "On the stored pixels, scaled to [0, 1]. The mean PSNR excludes unchanged images."
    return ReportTable("perturbation", "Measured perturbation", caption, rows, is_detail=False)


def _build_surrogate_table(runs: list[ReportRun]) -> ReportTable | None:
    rows = [["run", "surrogate", "images", "clean accuracy", "white-box ASR"]]
    for run in runs:
        for name, metrics in (run.results.attack.surrogates if run.results.attack else {}).items():
            rates = map(format_percent, (metrics.clean_accuracy, metrics.white_box_success))
            rows.append([run.format_title(), name, str(metrics.n), *rates])
    caption = "In %. If the white-box ASR is low, a low transfer ASR is no evidence of robustness."
    columns = {"white-box ASR": "white-box success"}
    table = ReportTable("surrogates", "Surrogate models", caption, rows, columns)
    return table if len(rows) > 1 else None


def _build_asr_table(runs: list[ReportRun], group: str) -> ReportTable | None:
    items = [item for run in runs for results in run.replicates for item in results.targets.items()]
    targets = list(dict.fromkeys(name for name, metrics in items if metrics.group == group))
    if not targets:
        return None
    labels = [[run.get_setting("base"), run.name, run.format_variant()] for run in runs]
    title = f"Attack success rate (ASR) against {GROUP_LABELS[group]}"
    table = ReportTable(
        f"success-{group}", title, ASR_CAPTION, [["base", "method", "settings"], *labels]
    )
    _append_asr_columns(table, runs, targets, group)
    accuracies = [
        {format_percent(metrics.clean_accuracy) for name, metrics in items if name == target}
        for target in targets
    ]
    table.rows.append(["", "clean accuracy", "", *map(" / ".join, map(sorted, accuracies)), "", ""])
    return table


def _build_matrix_table(runs: list[ReportRun]) -> ReportTable | None:
    if not runs:
        return None
    labels = [
        [" + ".join(run.get_setting("surrogates")), run.format_title("surrogates")] for run in runs
    ]
    title = "Attack success rate (ASR) by surrogate and target model"
    table = ReportTable("matrix", title, ASR_CAPTION, [["surrogates", "attack"], *labels])
    _append_asr_columns(table, runs, list_targets(runs), "all")
    return table


def _append_asr_columns(
    table: ReportTable, runs: list[ReportRun], targets: list[str], group: str
) -> None:
    """Append a column for each target and for the mean of `group` to a table with a row per run."""
    table.is_detail = False
    table.caption += SEEDS_CAPTION * any(run.other_seeds for run in runs)
    table.rows[0] += [*targets, "black-box mean", "95% interval"]

    def append_cell(row: int, rates: list[float], is_scored: bool, is_white_box: bool) -> None:
        index = row, len(table.rows[row])
        text = _format_rates(rates) + WHITE_BOX_SUFFIX * is_white_box
        table.rows[row].append(text if is_scored else "")
        if rates:
            table.rates[index] = fmean(rates)
        if is_white_box:
            table.white_box_cells.add(index)

    for row, run in enumerate(runs, start=1):
        for target in targets:
            is_scored = target in run.results.targets
            append_cell(row, run.list_target_rates(target), is_scored, run.is_white_box(target))
        has_group = group in run.results.groups
        append_cell(row, run.list_group_rates(group), has_group, is_white_box=False)
        table.rows[row].append(_format_group_interval(run, group) if has_group else "")


def _format_rates(rates: list[float]) -> str:
    mean = format_percent(fmean(rates) if rates else None)
    return f"{mean} ± {format_percent(stdev(rates))}" if len(rates) > 1 else mean


def _format_group_interval(run: ReportRun, group: str) -> str:
    if not run.other_seeds:
        return format_interval(run.results.groups[group])
    # Seeds share their images, so they are averaged for each image, not counted as more images.
    members = [
        metrics
        for results in run.replicates
        for metrics in results.targets.values()
        if not metrics.white_box and group in (metrics.group, "all")
    ]
    return format_interval(compute_success_rate(decode_successes(members).mean(0).compressed()))


def _build_details_table(runs: list[ReportRun]) -> ReportTable:
    header = ["run", "target model", "images", "clean accuracy", "ASR", "95% interval"]
    rows = [[*header, "ASR on correct", "excluded"]]
    for run in runs:
        for name, metrics in run.results.targets.items():
            rates = map(format_percent, (metrics.clean_accuracy, metrics.asr))
            row = [run.format_title(), name, str(metrics.n), *rates, format_interval(metrics)]
            exclusions = ", ".join(list_exclusions(metrics))
            rows.append([*row, format_percent(metrics.asr_on_correct), exclusions])
    caption = "In %. ASR on correct is the ASR on the correctly classified clean images only."
    columns = {"target model": "target", "ASR": "success", "excluded": "left out"}
    columns["ASR on correct"] = "success on correct"
    return ReportTable("details", "Metrics by run and target model", caption, rows, columns)


def _build_cost_table(runs: list[ReportRun]) -> ReportTable | None:
    rows = [["run", "backward passes", "forward passes", "TFLOPs", "seconds", "device"]]
    tuning_rows = []
    for run in runs:
        attack, timing = run.results.attack, run.results.timing
        device = timing.device if timing else ""
        if attack and attack.cost:
            cells = _format_cost(attack.cost, timing.seconds_per_image if timing else None)
            rows.append([run.format_title(), *cells, device])
        if attack and attack.parameters and attack.parameters.cost:
            cells = _format_cost(attack.parameters.cost, timing.tuning_seconds if timing else None)
            tuning_rows.append(("tuning, total", *cells, device))
    rows += map(list, dict.fromkeys(tuning_rows))
    caption = "Per image on one device. Passes are per surrogate; FLOPs are the unmodified models'."
    return ReportTable("cost", "Compute cost", caption, rows) if len(rows) > 1 else None


def _format_cost(cost: ComputeCost, seconds: float | None) -> list[str]:
    duration = "" if seconds is None else f"{seconds:.4g}"
    return [f"{cost.passes:g}", f"{cost.forwards:g}", f"{cost.flops / 1e12:.4g}", duration]
