"""Parse the rows and columns of a labels file, as data sets and spreadsheets write it."""

import csv
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile
from typing import Literal, NamedTuple

from vea_dist.errors import InputError, format_truncated_list
from vea_dist.storage import filesystem

MAX_FILE_BYTES = 512 << 20
NAME_HEADERS = (
    *("imageid", "filename", "file", "filepath", "imagepath", "path"),
    *("imagename", "image", "img", "name", "id"),
)
# Kaggle's LOC_val_solution.csv: a synset and four box coordinates for each object.
BOXES_HEADER = "predictionstring"
LABEL_HEADERS = (
    *("truelabel", "label", "classid", "classindex", "labelid", "class"),
    *("synset", "wnid", "category", "classname", BOXES_HEADER),
)
TARGET_HEADERS = ("targetclass", "targetedlabel", "targetlabel", "target")
DELIMITERS = ",;\t|"

type LabelKind = Literal["name", "index"]
type NumberedRows = Iterator[tuple[int, list[str]]]  # each non-empty row, with its line number

LABEL_KINDS: dict[str, LabelKind] = {"classname": "name", "classindex": "index"}


class LabelRow(NamedTuple):
    """One row of a labels file, with its cells as text."""

    line_number: int
    name: str
    label: str
    target: str


class LabelTable(NamedTuple):
    """The rows of a labels file, and what its header states about the labels."""

    rows: list[LabelRow]
    first_class: int = 0  # 1 in the NIPS 2017 format
    label_kind: LabelKind | None = None  # set if the header states it


def read_text(location: str) -> str:
    """Read a UTF-8 text file.

    Args:
        location: The file's path or URL.

    Returns:
        The text. An invalid byte becomes U+FFFD, which is harmless in a column that is not used.
    """
    text = filesystem.read(location, limit=MAX_FILE_BYTES).decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{location} has NUL bytes, so it is UTF-16 or binary. Save it as UTF-8.")
    return text


def format_encoding_hint(values: Iterable[str]) -> str:
    """Explain values that `read_text` could not decode.

    Args:
        values: Cells or lines of a file.

    Returns:
        Sentences to append to an error message; empty if every value was valid UTF-8.
    """
    invalid = [value for value in values if "\N{REPLACEMENT CHARACTER}" in value]
    return (
        f" Invalid UTF-8 in {format_truncated_list(invalid)}. Save the file as UTF-8."
        if invalid
        else ""
    )


def normalize_header(cell: str) -> str:
    """Normalize a column header for comparison.

    Args:
        cell: The header as written.

    Returns:
        Its letters and digits, case-folded.
    """
    return re.sub(r"[\W_]", "", cell.casefold())


def read_label_table(location: str, is_image_name: Callable[[str], bool]) -> LabelTable:
    """Read a labels file: a CSV, or `name label` lines as in ImageNet's val.txt.

    Args:
        location: The file's path or URL.
        is_image_name: Whether a cell names an image; used if there is no known header.

    Returns:
        The rows, with their cells as text.
    """
    text = read_text(location)
    for rows in _iter_candidate_rows(text):
        with suppress(csv.Error):  # the file has another delimiter
            if table := _parse_with_header(rows, location):
                return table
    if table_rows := max(
        (_parse_two_columns(rows, is_image_name) for rows in _iter_candidate_rows(text)),
        key=lambda rows: sum(is_image_name(row.name) for row in rows),
    ):
        return LabelTable(table_rows)
    raise InputError(
        f"Cannot find the image names and labels in {location}. It must be a CSV with a header "
        f"such as filename,label, or have only an image's name and its label on each line."
    )


def _iter_candidate_rows(text: str) -> Iterator[NumberedRows]:
    """Split `text` at each delimiter in turn, and then at each line's last space."""
    for delimiter in DELIMITERS:
        yield _split_csv(text, delimiter)
    lines = enumerate(io.StringIO(text, newline=None), 1)
    yield ((number, row) for number, line in lines if (row := line.strip().rsplit(maxsplit=1)))


def _split_csv(text: str, delimiter: str) -> NumberedRows:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return ((line_number, row) for line_number, row in rows if any(row))


def _parse_with_header(rows: NumberedRows, location: str) -> LabelTable | None:
    for _, header_row in rows:
        if len(header_row) < 2:
            continue
        headers = [normalize_header(cell) for cell in header_row]
        name_header, label_header, _ = used_headers = [
            next((header for header in known_headers if header in headers), None)
            for known_headers in (NAME_HEADERS, LABEL_HEADERS, TARGET_HEADERS)
        ]
        if name_header is None or label_header is None:
            continue
        for header in filter(None, used_headers):
            if headers.count(header) > 1:
                column = header_row[headers.index(header)]
                raise InputError(f"{location} has two columns named {column}.")
        label_rows = []
        for line_number, row in rows:
            if any(row[len(headers) :]):
                raise InputError(
                    f"Line {line_number} of {location} has more cells than the header."
                )
            if row == header_row:  # repeated where two files were concatenated
                continue
            cells: dict[str | None, str] = dict(zip(headers, row, strict=False))
            name, label, target = (cells.get(header, "") for header in used_headers)
            if label_header == BOXES_HEADER:
                label = _parse_box_class(label, f"Line {line_number} of {location}")
            label_rows.append(LabelRow(line_number, name, sys.intern(label), sys.intern(target)))
        if (name_header, label_header) == ("imageid", "truelabel"):
            return LabelTable(label_rows, _infer_first_class(header_row, label_rows, location))
        return LabelTable(label_rows, label_kind=LABEL_KINDS.get(label_header))
    return None


def _parse_box_class(cell: str, position: str) -> str:
    class_names = sorted(set(cell.split()[::5]))
    if len(class_names) > 1:
        raise InputError(
            f"{position} has boxes of several classes: {format_truncated_list(class_names)}."
        )
    return "".join(class_names)


def _infer_first_class(header_row: list[str], rows: list[LabelRow], location: str) -> int:
    """Return 0 or 1 for a header such as image_id,true_label, which may be NIPS 2017's retyped."""
    headers = {cell.casefold() for cell in header_row}
    if {"imageid", "truelabel"} <= headers or any("landing" in header for header in headers):
        return 1  # OriginalLandingURL is a column that only NIPS 2017 has
    if any(re.match(r"0(?![.,]?0*[1-9])|[^\d+]", row.label) for row in rows):  # a zero, or a name
        return 0
    raise InputError(
        f"Cannot tell whether the labels in {location} count from 0 or from 1. "
        f"Use the header filename,label for 0, or ImageId,TrueLabel for 1."
    )


def _parse_two_columns(rows: NumberedRows, is_image_name: Callable[[str], bool]) -> list[LabelRow]:
    """Parse rows of a name and a label under an unknown header or none; empty if they are not."""
    rows = ((line_number, [cell for cell in row if cell]) for line_number, row in rows)
    label_rows: list[LabelRow] = []
    with suppress(csv.Error):
        for number, (name, *labels) in dropwhile(lambda row: not is_image_name(row[1][0]), rows):
            if len(labels) > 1 or not (labels or label_rows):
                return []
            label_rows.append(LabelRow(number, name, sys.intern("".join(labels)), ""))
        return label_rows
    return []
