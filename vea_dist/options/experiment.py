"""Expands an experiment into the options of its stages, all validated before any stage runs."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from vea_dist.errors import InputError, format_suggestion
from vea_dist.options.attack import AttackSettings, UnusedOptionExplainer, reject_unused_options
from vea_dist.options.commands import (
    AttackOptions,
    EvaluateOptions,
    PrepareOptions,
    ReportOptions,
    RunOptions,
    TuneOptions,
)
from vea_dist.options.fields import BaseOptions
from vea_dist.options.groups import CommonAttackOptions, ExperimentOptions, TargetOptions
from vea_dist.options.loader import build_options
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint import read_directory_fingerprint
from vea_dist.storage.json_document import hash_json

GRID_AXES = [*AttackSettings.get_fields(), "surrogates", "target_class"]
TUNING_AXES = ("norm", "epsilon", "steps", "seed", "surrogates")


class PlannedRun(NamedTuple):
    """One cell of the grid."""

    attack: AttackOptions
    evaluate: EvaluateOptions


@dataclass
class ExperimentPlan:
    """The options of each stage. `runs` are keyed by the name of their directory in `out`."""

    prepare: list[PrepareOptions]
    tune: list[TuneOptions]
    runs: dict[str, PlannedRun]
    report: ReportOptions

    @classmethod
    def from_options(
        cls,
        options: RunOptions,
        explain: UnusedOptionExplainer = AttackSettings.explain_unused_options,
    ) -> Self:
        """Plan the stages. The default `explain` does not import a user's method."""
        data, limit = get_clean_location(options), _resolve_preparation_limit(options)
        tunings: dict[str, TuneOptions] = {}
        runs = {}
        for name, (cell, axes) in _expand_grid(options, explain).items():
            out = filesystem.join(options.out, name, "adversarial")
            params = cell.params if cell.uses_params else None
            if options.tune and cell.uses_params and not params and cell.resolved_epsilon > 0:
                tuning = _plan_tuning(options, cell, axes, None if limit else data, out)
                params = tunings.setdefault(tuning.out, tuning).out
            results = filesystem.join(options.out, name, "results.json")
            runs[name] = PlannedRun(
                derive_options(AttackOptions, cell, data=data, params=params, out=out),
                plan_evaluation(options, out, data, results),
            )
        report = ReportOptions(
            results=[run.evaluate.out for run in runs.values()],
            out=filesystem.join(options.out, "report"),
        )
        preparations = list(_plan_preparations(options, tunings.values()))
        plan = cls(preparations, list(tunings.values()), runs, report)
        if tunings and (options.only or 0) >= (count := plan.max_tuned_surrogates):
            raise InputError(f"only={options.only} is out of range for {count} surrogates.")
        return plan

    @property
    def surrogates(self) -> list[str]:
        """The surrogates of every stage."""
        stages = (*(run.attack for run in self.runs.values()), *self.tune)
        return list(dict.fromkeys(name for stage in stages for name in stage.surrogates))

    @property
    def max_tuned_surrogates(self) -> int:
        return max(len(tuning.surrogates) for tuning in self.tune)


def derive_options[Options: BaseOptions](
    options_class: type[Options], parent: BaseOptions, **overrides: Any
) -> Options:
    """Return `options_class` with the values that it shares with `parent`, and `overrides`."""
    return build_options(options_class, parent.get_shared_values(options_class) | overrides)


def get_clean_location(options: ExperimentOptions) -> str:
    """Return the shards to attack: `data`, or those that are prepared from `source`."""
    return options.data or filesystem.join(options.out, "clean")


def plan_evaluation(options: TargetOptions, data: str, clean: str, out: str) -> EvaluateOptions:
    """Return the evaluation of shards whose manifest gives their labels, budget, goal and seed."""
    values = options.get_shared_values(TargetOptions) | {"data": data, "clean": clean, "out": out}
    return build_options(EvaluateOptions, values)


def _resolve_preparation_limit(options: ExperimentOptions) -> int | None:
    """Return `limit`, or None for `only_correct` or if `out` has the whole source prepared."""
    if options.only_correct or not (options.source and options.limit):
        return None
    stored = read_directory_fingerprint(filesystem.join(options.out, "clean"))
    return None if stored and stored.settings.get("limit") is None else options.limit


def _get_pool_directory(options: RunOptions, seed: int) -> str:
    return filesystem.join(options.out, f"tuning-pool_seed-{seed}")


def plan_preparation(
    options: ExperimentOptions, source: str, directory: str = "clean", **overrides: Any
) -> PrepareOptions:
    """Return the options that convert `source` to shards in a `directory` of `options.out`."""
    out = filesystem.join(options.out, directory)
    if filesystem.make_absolute(out).startswith(f"{filesystem.make_absolute(source)}/"):
        raise InputError(f"out is inside {source}, where its figures would be read as images.")
    values = {"shard_size": None, "limit": _resolve_preparation_limit(options)} | overrides
    return derive_options(PrepareOptions, options, source=source, out=out, **values)


def _plan_preparations(
    options: RunOptions, tunings: Iterable[TuneOptions]
) -> Iterator[PrepareOptions]:
    """Plan the images of `source` to attack, those to tune on, and `tune_source`."""
    if options.source:
        clean = plan_preparation(options, options.source)
        yield clean
        for out, tuning in {tuning.data: tuning for tuning in tunings}.items():
            if out == _get_pool_directory(options, tuning.seed):
                stored = read_directory_fingerprint(clean.out)
                size = clean.size or (stored.settings["size"] if stored else None)
                pool_size, seed = tuning.pool_sampling
                yield replace(clean, out=out, size=size, limit=pool_size, sample_seed=seed)
    if source := options.tune_source:
        yield plan_preparation(
            options, source, "tuning-set", labels=options.tune_labels, limit=None
        )


def _expand_grid(
    options: RunOptions, explain: UnusedOptionExplainer
) -> dict[str, tuple[CommonAttackOptions, list[str]]]:
    """Return each cell's options and the axes that it varies, by the cell's name."""
    combinations = []
    for overrides in _iter_combinations(options.grid or [{}]):
        cell = derive_options(CommonAttackOptions, options, **overrides | {"target_class": None})
        # The axis value targeted=false overrides target_class, which implies targeted=true.
        if cell.targeted or "targeted" not in overrides:
            cell = derive_options(CommonAttackOptions, options, **overrides)
        combinations.append((cell, [axis for axis in overrides if axis not in ("method", "base")]))
    reject_unused_options([cell for cell, _ in combinations], options.params is not None, explain)
    cells: dict[str, tuple[CommonAttackOptions, list[str]]] = {}
    for cell, axes in combinations:
        unused = explain(cell)
        name = _format_name([cell.method_name, *[cell.base] * ("base" not in unused)], cell, axes)
        cell.reset_unused_options(unused)
        if cells.setdefault(name, (cell, axes))[0] != cell:
            raise InputError(f"Two runs of the grid differ, but both are named {name}.")
    return cells


def _iter_combinations(grid: list[dict[str, list[Any]]]) -> Iterator[dict[str, Any]]:
    for block in grid:
        for axis, values in block.items():
            if axis not in GRID_AXES:
                raise InputError(f"grid cannot vary {axis!r}.{format_suggestion(axis, GRID_AXES)}")
            if not values:
                raise InputError(f"grid has no value for {axis}.")
        for combination in itertools.product(*block.values()):
            yield dict(zip(block, combination, strict=True))


def _plan_tuning(
    options: RunOptions,
    cell: CommonAttackOptions,
    axes: list[str],
    data: str | None,
    attack_out: str,
) -> TuneOptions:
    """Return the tuning that `cell` would get without a grid. Equal ones have the same `out`.

    `data` is None if only a sample of the source is prepared for the attack.
    """
    varied = {
        axis: getattr(cell, axis)
        for axis in axes
        if axis in TUNING_AXES and getattr(cell, axis) != getattr(options, axis)
    }
    if len(cell.surrogates) == 1:  # it can only be tuned against the other listed surrogates
        varied.pop("surrogates", None)
        if cell.surrogates[0] not in options.surrogates:
            raise InputError(f"grid uses {cell.surrogates[0]}, which surrogates does not list.")
    stored = read_directory_fingerprint(attack_out)
    if stored and stored.format == 1:  # a grid in format 1 has one tuning
        varied = {}
    if options.tune_source:
        data = filesystem.join(options.out, "tuning-set")
    data = data or _get_pool_directory(options, varied.get("seed", options.seed))
    out = filesystem.join(options.out, f"{_format_name(['params'], cell, varied)}.json")
    return derive_options(
        TuneOptions, options, **varied, data=options.tune_data or data, out=out, only=None
    )


def _format_name(prefixes: list[str], cell: CommonAttackOptions, axes: Iterable[str]) -> str:
    """Return a file or directory name such as vea_mi_q-5."""
    parts = [*prefixes, *(_format_axis(axis, getattr(cell, axis)) for axis in axes)]
    return join_file_name(parts)


def join_file_name(parts: Iterable[str]) -> str:
    """Join `parts` with underscores, and replace the characters that are unsafe in a file name."""
    return re.sub(r"[^\w.+-]", "-", "_".join(parts))


def _format_axis(axis: str, value: Any) -> str:
    if isinstance(value, list):
        value = "+".join(value) or "none"
    elif isinstance(value, dict):  # method_arguments, which may hold secrets
        value = hash_json(repr(value))[:8]
    return f"{axis}-{value:g}" if isinstance(value, float) else f"{axis}-{value}".lower()
