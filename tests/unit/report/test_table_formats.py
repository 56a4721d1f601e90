"""Escaping of table cells."""

from vea_dist.report.table_formats import format_csv, format_markdown


def test_markdown_syntax_in_a_cell_is_escaped():
    assert format_markdown([["h"], ["a|b\nc_d _e_"]]).splitlines()[-1] == r"| a\|b c_d \_e\_ |"


def test_a_spreadsheet_formula_in_a_cell_is_escaped():
    assert format_csv([["-1+2", -1, "@a", " =b"]]) == b"'-1+2,-1,'@a,' =b\r\n"
