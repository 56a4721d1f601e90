"""Assign each image its class, from a labels file or from its directory's name."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal, NamedTuple, overload

from vea_dist.data.class_index import ClassIndex
from vea_dist.data.image_directory import remove_suffix
from vea_dist.data.label_csv import LabelKind, LabelTable, format_encoding_hint, read_label_table
from vea_dist.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

NIPS_CLASS_COUNT = 1000


class ImageLabel(NamedTuple):
    """An image's true class and its target class; each is None if it was not given."""

    true: int | None = None
    target: int | None = None


def read_directory_labels(
    names: Sequence[str], source: str, classes: ClassIndex
) -> list[ImageLabel]:
    """Label each image by the innermost directory that names a class.

    With `ClassIndex.from_names`, the top-level directory is used instead, as in `ImageFolder`.

    Args:
        names: The images' paths, relative to `source`.
        source: The absolute path or URL of the image directory, whose own name may be a class.
        classes: The class names.

    Returns:
        One label for each name. All are empty if no image is in a class directory.
    """
    source_name = source.rstrip("/").rpartition("/")[2]
    labels = []
    for name in names:
        parents = name.split("/")[:-1]
        candidates = parents[:1] if classes.is_from_directories else [*parents[::-1], source_name]
        indices = map(classes.find_name, candidates)
        labels.append(ImageLabel(next((index for index in indices if index is not None), None)))
        if labels[-1].true is None and parents:
            hint = "With --classes sorted, the directories are numbered as in ImageFolder. "
            raise InputError(
                f"Cannot determine the class of {name}: the directory "
                f"{classes.format_unknown_class_error(candidates[0])} "
                f"{'' if classes.indices else hint}"
                f"Or give a CSV with --labels, or --labels none to use the surrogates' predictions."
            )
    unlabelled = [name for name, label in zip(names, labels, strict=True) if label.true is None]
    has_classes = bool(classes.indices) or classes.is_from_directories
    if unlabelled and (len(unlabelled) < len(names) or has_classes):
        raise InputError(
            f"Some images in {source} are in no class directory: "
            f"{format_truncated_list(unlabelled)}."
        )
    return labels


@overload
def read_csv_labels(
    names: Sequence[str], location: str, classes: ClassIndex, skip_unlisted: Literal[False] = False
) -> list[ImageLabel]: ...
@overload
def read_csv_labels(
    names: Sequence[str], location: str, classes: ClassIndex, skip_unlisted: bool
) -> Sequence[ImageLabel | None]: ...
def read_csv_labels(
    names: Sequence[str], location: str, classes: ClassIndex, skip_unlisted: bool = False
) -> Sequence[ImageLabel | None]:
    """Label each image from a labels file.

    Args:
        names: The images' paths, relative to the image directory.
        location: The path or URL of the labels file.
        classes: The class names.
        skip_unlisted: Whether an image may have no row. At least one image must have one.

    Returns:
        One label for each name, or None for an image without a row.
    """
    matcher = _FilenameMatcher(names)
    table = read_label_table(location, lambda cell: bool(matcher.find_images(cell)))
    parser = _LabelParser(table, classes, location)
    labels: dict[str, ImageLabel] = {}
    parsed: dict[tuple[str, str], ImageLabel] = {}  # by cells, so that images share an object
    unmatched, repeated = [], []
    for row in table.rows:
        position = f"Line {row.line_number} of {location}"
        matches = matcher.find_images(row.name)
        if len(matches) > 1:
            raise InputError(
                f"{position}: {row.name} could be any of {format_truncated_list(matches)}."
            )
        if not matches:
            unmatched.append(row.name or f"line {row.line_number}")
            continue
        if (label := parsed.get((row.label, row.target))) is None:
            label = parsed[row.label, row.target] = ImageLabel(
                parser.parse_label(row.label, position),
                parser.parse_label(row.target, position) if row.target else None,
            )
        if matches[0] in labels:
            repeated.append(row.name)
        if labels.setdefault(matches[0], label) != label:
            raise InputError(f"{position} repeats {row.name} with another label.")
    unlisted = [name for name in names if name not in labels]
    encoding_hint = format_encoding_hint(unmatched)
    if unlisted and (not skip_unlisted or not labels or encoding_hint):
        hint = (
            f" Its rows for {format_truncated_list(unmatched)} match no image." if unmatched else ""
        )
        if labels and not encoding_hint:
            hint += " Pass --skip-unlisted to skip the images without a row."
        raise InputError(
            f"{location} has no row for {format_truncated_list(unlisted)}.{hint}{encoding_hint}"
        )
    if unlisted:
        logger.warning(
            f"{location}: skipped {len(unlisted)} images without a row: "
            f"{format_truncated_list(unlisted)}."
        )
    if unmatched:
        logger.warning(
            f"{location}: {len(unmatched)} rows match no image: {format_truncated_list(unmatched)}."
        )
    if repeated:
        logger.warning(
            f"{location}: {len(repeated)} rows are repeated: {format_truncated_list(repeated)}."
        )
    return [labels.get(name) for name in names]


class _LabelParser:
    """Converts cells to class indices. A table's numbers are all class names or all indices."""

    def __init__(self, table: LabelTable, classes: ClassIndex, location: str) -> None:
        self.classes = classes
        self.first_class = table.first_class
        self.class_count = len(classes.indices) or (NIPS_CLASS_COUNT if table.first_class else None)
        self.label_kind = table.label_kind or self._infer_label_kind(table, location)

    def parse_label(self, cell: str, position: str) -> int:
        if not cell:
            raise InputError(f"{position} has no label.")
        is_number = _parse_integer(cell) is not None
        is_index = is_number and self.label_kind == "index"
        index = self._parse_as_index(cell) if is_index else self._parse_as_name(cell)
        if index is not None:
            return index
        if is_index:
            last = f" to {self.class_count - 1 + self.first_class}" if self.class_count else ""
            raise InputError(
                f"{position}: the label {cell} is out of range; "
                f"it counts from {self.first_class}{last}."
            )
        cause = "the labels are class names" if is_number else "the label is not a whole number"
        raise InputError(f"{position}: {cause}. {self.classes.format_unknown_class_error(cell)}")

    def _parse_as_name(self, cell: str) -> int | None:
        index, number = self.classes.find_name(cell), _parse_integer(cell)
        return self.classes.find_number(number) if index is None and number is not None else index

    def _parse_as_index(self, cell: str) -> int | None:
        if (number := _parse_integer(cell)) is None:
            return None
        index = number - self.first_class
        return None if index < 0 or (self.class_count and index >= self.class_count) else index

    def _infer_label_kind(self, table: LabelTable, location: str) -> LabelKind:
        cells = sorted({cell for row in table.rows for cell in (row.label, row.target)})
        numbers = [cell for cell in cells if _parse_integer(cell) is not None]
        if all(self._parse_as_name(cell) in (None, self._parse_as_index(cell)) for cell in numbers):
            return "index"  # no number would be another class as a name
        names = {cell for cell in cells if self._parse_as_name(cell) is not None}
        indices = {cell for cell in numbers if self._parse_as_index(cell) is not None}
        if names > indices:
            return "name"
        if indices > names:
            return "index"
        if names == indices:
            raise InputError(
                f"The labels in {location} ({format_truncated_list(numbers)}) are valid both as "
                "class names and as class indices, with different results. Use the header "
                "filename,class_name for names, or filename,class_index for indices that count "
                "from 0."
            )
        raise InputError(
            f"{location} mixes class names ({format_truncated_list(sorted(names - indices))}) and "
            f"class indices ({format_truncated_list(sorted(indices - names))}). Use one or the "
            "other for all labels and targets."
        )


def _parse_integer(cell: str) -> int | None:
    # A spreadsheet may write 7 as 7.0 or 7,00. Three zeros could be a thousands separator.
    if match := re.fullmatch(r"([+-]?\d{1,18})(?:[.,]0{1,2})?", cell):
        return int(match[1])
    # NumPy writes 281 as 2.81e+02. With fewer decimals it could be another number, rounded.
    match = re.fullmatch(r"\d\.(\d+)[eE]\+?(\d\d?)", cell)
    if match and len(match[1]) >= int(match[2]) and float(cell).is_integer():
        return int(float(cell))
    return None


class _FilenameMatcher:
    """Matches a cell to images, with or without directories and extension, exact case first."""

    def __init__(self, names: Sequence[str]) -> None:
        self.by_path = {_normalize_path(name): name for name in names}
        self._stem_tables: dict[int, dict[str, str | list[str]]] = {}

    def find_images(self, cell: str) -> list[str]:
        path = _normalize_path(cell).removeprefix("./")
        if path in self.by_path:
            return [self.by_path[path]]
        if matches := self._match_suffix(path):
            return matches
        # The cell may have more leading directories than the image's relative path.
        return [self.by_path[key] for key in _list_path_suffixes(path) if key in self.by_path][:1]

    def _match_suffix(self, path: str) -> list[str]:
        depth, folded = path.count("/") + 1, path.casefold()
        table = self._get_stem_table(depth)
        exact, inexact = [], []
        for stem in dict.fromkeys([folded, _remove_extension(folded)]):
            found = table.get(stem, [])
            for candidate in [found] if isinstance(found, str) else found:
                suffix = "/".join(candidate.split("/")[-depth:])
                forms = suffix, remove_suffix(suffix)
                if path in forms:
                    exact.append(self.by_path[candidate])
                elif folded in map(str.casefold, forms):
                    inexact.append(self.by_path[candidate])
        return exact or inexact

    def _get_stem_table(self, depth: int) -> dict[str, str | list[str]]:
        """Return the paths by their last `depth` parts, case-folded and without extension."""
        if depth not in self._stem_tables:
            table = self._stem_tables[depth] = {}
            for path in self.by_path:
                if len(parts := path.split("/")) >= depth:
                    stem = _remove_extension("/".join(parts[-depth:]).casefold())
                    if isinstance(found := table.setdefault(stem, path), list):
                        found.append(path)
                    elif found != path:  # a list for every path would double the memory
                        table[stem] = [found, path]
        return self._stem_tables[depth]


def _remove_extension(path: str) -> str:
    stem, dot, extension = path.rpartition(".")
    return stem if dot and "/" not in extension else path


def _normalize_path(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\\", "/"))


def _list_path_suffixes(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
