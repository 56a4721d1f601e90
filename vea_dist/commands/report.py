"""`vea report`: convert results files to tables, figures and an HTML page."""

import logging

from vea_dist.errors import InputError, redact
from vea_dist.options.commands import ReportOptions
from vea_dist.report import table_formats
from vea_dist.report.figures import render_figures
from vea_dist.report.html_report import render_html
from vea_dist.report.output_files import PAGE_NAME, check_report_kind, get_report_files
from vea_dist.report.runs import build_runs
from vea_dist.report.tables import build_tables
from vea_dist.storage import filesystem
from vea_dist.storage.schemas import GALLERY_SUFFIX, EvaluationResults

logger = logging.getLogger(__name__)


def report(options: ReportOptions) -> str:
    """Write the report of `options.results` to `options.out`.

    Args:
        options: The command's options.

    Returns:
        The location of the HTML page.
    """
    if not options.results:
        raise InputError("--results requires at least one file.")
    check_report_kind(options.out)
    runs = build_runs({location: EvaluationResults.read(location) for location in options.results})
    for run in runs:
        run.gallery_png = filesystem.read_if_file(
            filesystem.get_sidecar_path(run.location, GALLERY_SUFFIX)
        )
        run.location = redact(run.location)
    tables, figures = build_tables(runs), list(render_figures(runs))

    files = {f"{figure.name}.png": figure.png for figure in figures}
    for table in tables:
        files[f"{table.name}.csv"] = table_formats.format_csv(table.csv_rows)
        files[f"{table.name}.md"] = f"{table_formats.format_markdown(table.rows)}\n".encode()
        files[f"{table.name}.tex"] = f"{table.format_latex()}\n".encode()
    files[PAGE_NAME] = render_html(runs, tables, figures).encode()
    get_report_files(options.out).replace(files)
    page_location = filesystem.join(options.out, PAGE_NAME)
    logger.info("The report is %s", page_location)
    return page_location
