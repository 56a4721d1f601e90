"""The labels, order, tables and figures of runs, including those of custom methods."""

from support.data import ROOT

from vea_dist.report.figures import render_figures
from vea_dist.report.runs import build_runs
from vea_dist.report.tables import build_tables
from vea_dist.storage.json_document import hash_json
from vea_dist.storage.schemas import ComputeCost, EvaluationResults

CUSTOM_METHOD = "missing.py:Median"


def create_results(**settings):
    results = EvaluationResults.read(str(ROOT / "tests/stored/format-1/out/vea_mi/results.json"))
    results.attack_settings = results.attack_settings.model_copy(update=settings)
    results.attack.parameters = None
    return results


def test_custom_methods_are_sorted_last_and_labelled_by_their_arguments():
    hashes = [hash_json({"k": 1}), None]
    results = {
        str(value): create_results(method=CUSTOM_METHOD, method_arguments=value) for value in hashes
    }
    runs = build_runs(results | {"baseline": create_results(method="ens")})
    assert [run.format_title() for run in runs] == [
        "ens on mi",
        f"{CUSTOM_METHOD} on mi, method_arguments {hashes[0][:8]}",
        f"{CUSTOM_METHOD} on mi, no method_arguments",
    ]


def test_figures_without_losses_or_passes_are_omitted():
    results = create_results(method=CUSTOM_METHOD)
    results.attack.losses = {"a": [], "b": []}
    results.attack.cost = ComputeCost(passes=0, forwards=0, flops=0)
    assert [figure.name for figure in render_figures(build_runs({"r": results}))] == []


def test_loss_curves_may_differ_in_length():
    results = create_results(method=CUSTOM_METHOD)
    results.attack.losses, results.attack.cost = {"a": [1.0, 2.0], "b": []}, None
    assert "losses" in [figure.name for figure in render_figures(build_runs({"r": results}))]


def test_csv_column_names_are_stable():
    tables = {table.name: table for table in build_tables(build_runs({"r": create_results()}))}
    assert ",".join(tables["details"].csv_rows[0]) == (
        "run,target,images,clean accuracy,success,95% interval,success on correct,left out"
    )
    assert "ASR" in tables["details"].rows[0]
