"""Merged seeds, the surrogate-by-target matrix, LaTeX tables and the opening sentences."""

from support.data import ROOT

from vea_dist.evaluation.metrics import compute_group_rates
from vea_dist.report.figures import render_figures
from vea_dist.report.html_report import render_html
from vea_dist.report.runs import build_runs
from vea_dist.report.summary import build_summaries
from vea_dist.report.tables import build_tables
from vea_dist.storage.schemas import EvaluationResults, TargetMetrics


def create_results(successes, white_box=(), name=None, **settings):
    results = EvaluationResults.read(str(ROOT / "tests/stored/format-1/out/vea_mi/results.json"))
    settings = {"epsilon": 8 / 255} | settings
    results.attack_settings = results.attack_settings.model_copy(update=settings)
    results.attack.parameters, results.name = None, name
    results.targets = {
        target: TargetMetrics(
            n=len(text),
            asr=text.count("1") / len(text),
            asr_interval=(0, 1),
            clean_accuracy=0.92,
            asr_on_correct=None,
            successes=text,
            white_box=target in white_box,
        )
        for target, text in successes.items()
    }
    results.groups = compute_group_rates(results.targets)
    return results


def create_runs(*results):
    return build_runs({f"{index}.json": result for index, result in enumerate(results)})


def get_tables(runs):
    return {table.name: table for table in build_tables(runs)}


def test_seeds_are_merged_as_mean_and_sample_standard_deviation():
    texts = ["1000", "1100", "1110"]
    runs = create_runs(*(create_results({"a": text}, seed=seed) for seed, text in enumerate(texts)))
    tables = get_tables(runs)
    (row,) = tables["success-cnn"].rows[1:-1]
    assert row[2:] == ["3 seeds", "50.0 ± 25.0", "50.0 ± 25.0", "15.0 to 85.0"]
    assert [row[4] for row in tables["details"].rows[1:]] == ["25.0", "50.0", "75.0"]
    assert r"50.0 $\pm$ 25.0" in tables["success-cnn"].format_latex()
    assert build_summaries(runs)[0].sentences == ["a: accuracy falls from 92% to 50% at 8/255."]


def test_runs_that_differ_in_more_than_the_seed_are_not_merged():
    for difference in ({"q": 9.0}, {"name": "other"}, {"params": None}, {"seed": 0}):
        first = create_results({"a": "10"}, seed=0)
        second = create_results({"a": "11"}, **{"seed": 1} | difference)
        assert len(get_tables(create_runs(first, second))["success-cnn"].rows) == 4, difference


def test_the_matrix_marks_the_best_black_box_cell_and_white_box_cells():
    runs = create_runs(
        create_results({"a": "1111", "b": "1000"}, white_box=["a"], surrogates=["a"]),
        create_results({"a": "1100", "b": "1110"}, surrogates=["c"]),
    )
    table = get_tables(runs)["matrix"]
    assert table.rows[1][:4] == ["a", "vea on mi", "100.0 (white-box)", "25.0"]
    lines = table.format_latex().splitlines()
    assert [lines[1], lines[3], lines[-2]] == [r"\toprule", r"\midrule", r"\bottomrule"]
    assert lines[4].startswith("a & vea on mi & 100.0$^*$ & 25.0 & 25.0 &")
    assert lines[5].startswith(r"c & vea on mi & \textbf{50.0} & \textbf{75.0} & \textbf{62.5} &")
    assert "matrix" in [figure.name for figure in render_figures(runs)]
    assert build_summaries(runs)[0].sentences[1] == "b: accuracy falls from 92% to 25% at 8/255."


def test_one_rate_has_no_chart_and_no_matrix():
    runs = create_runs(create_results({"a": "10"}))
    assert not {figure.name for figure in render_figures(runs)} - {"losses"}
    assert "matrix" not in get_tables(runs)


def test_an_old_targeted_result_claims_no_adversarial_accuracy():
    (summary,) = build_summaries(create_runs(create_results({"a": "1000"}, targeted=True)))
    assert summary.sentences == [
        "a: clean accuracy is 92%; 25% of the images reach their target class at 8/255."
    ]


def test_the_page_opens_with_the_answer_and_names_stay_text():
    runs = create_runs(create_results({"<script>": "10"}, name="=1+1<script>"))
    page = render_html(runs, build_tables(runs), [])
    assert "<script>" not in page
    assert page.index("accuracy falls") < page.index("<table>") < page.index("Research detail")
    assert page.index("Research detail") < page.index("Compute cost")
