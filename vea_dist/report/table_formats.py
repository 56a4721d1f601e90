"""Tables as CSV, Markdown, LaTeX and plain text, with every cell escaped."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Sequence

from tabulate import tabulate

Rows = Sequence[Sequence[str]]  # the first is the header
CellIndex = tuple[int, int]  # (row, column); the header is row 0

_LATEX_ESCAPES = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {symbol: f"{{{symbol}}}" for symbol in "[]*"}  # or a preceding \\ would parse them
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def format_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Return `rows` as UTF-8 CSV, with spreadsheet formulas escaped."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_escape_csv_formula(cell) for cell in row] for row in rows)
    return buffer.getvalue().encode(errors="backslashreplace")


def _escape_csv_formula(cell: object) -> object:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def format_plain(rows: Rows) -> str:
    """Return `rows`, header first, as aligned plain text."""
    return _format_table(rows, "simple")


def format_markdown(rows: Rows) -> str:
    """Return `rows`, header first, as a GitHub Markdown table."""
    special = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"  # an underscore within a word is safe
    return _format_table(
        [[re.sub(special, r"\\\g<0>", cell) for cell in row] for row in rows], "github"
    )


def format_latex(
    rows: Rows, bold_cells: Collection[CellIndex] = (), starred_cells: Collection[CellIndex] = ()
) -> str:
    """Format a LaTeX tabular, which needs the package booktabs.

    Args:
        rows: The header, then the data rows.
        bold_cells: The cells to set in bold.
        starred_cells: The cells to mark with a superscript asterisk.

    Returns:
        The LaTeX source.
    """

    def format_cell(index: CellIndex, cell: str) -> str:
        text = _replace_control_characters(cell).translate(_LATEX_ESCAPES)
        text = f"\\textbf{{{text}}}" if index in bold_cells else text
        return text + "$^*$" * (index in starred_cells)

    header, *body = [
        " & ".join(format_cell((row, column), cell) for column, cell in enumerate(cells)) + r" \\"
        for row, cells in enumerate(rows)
    ]
    begin = f"\\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines)


def _replace_control_characters(cell: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", cell)


def _format_table(rows: Rows, style: str) -> str:
    header, *body = [list(map(_replace_control_characters, row)) for row in rows]
    return tabulate(body, header, tablefmt=style, disable_numparse=True)
