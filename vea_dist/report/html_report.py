"""The report as one self-contained HTML page."""

import base64

import jinja2

from vea_dist.report.console import format_images, format_run_budget
from vea_dist.report.figures import RenderedFigure
from vea_dist.report.runs import ReportRun
from vea_dist.report.summary import build_summaries
from vea_dist.report.tables import ReportTable

MAX_GALLERY_COUNT = 3  # each adds megabytes; every run's gallery is also beside its results


def render_html(
    runs: list[ReportRun], tables: list[ReportTable], figures: list[RenderedFigure]
) -> str:
    """Render the page, with the galleries of the runs that have the highest ASR.

    Args:
        runs: The runs, in display order.
        tables: The tables to include.
        figures: The figures to embed.

    Returns:
        The HTML source.
    """
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    by_asr = sorted(runs, key=lambda run: -(run.get_asr_percent() or 0))
    gallery = [run for run in by_asr if run.gallery_png][:MAX_GALLERY_COUNT]
    return environment.get_template("report.jinja").render(
        summaries=build_summaries(runs),
        facts=_list_common_facts(runs),
        tables=tables,
        figures=figures,
        gallery=gallery,
    )


def _list_common_facts(runs: list[ReportRun]) -> list[str]:
    """List the descriptions that apply to every run."""
    facts_by_run = [
        [
            format_images(run.results),
            format_run_budget(run.results),
            f"surrogates: {', '.join(run.get_setting('surrogates') or ['unknown'])}",
            f"labels: {run.results.labels}",
            *run.results.qualifiers,
        ]
        for run in runs
    ]
    return [fact for fact in facts_by_run[0] if all(fact in facts for facts in facts_by_run)]
