"""The parquet files of a Hugging Face dataset as an `ImageSource`."""

import logging
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

from vea_dist.data.class_index import ClassIndex
from vea_dist.data.image_source import SourceImage, SourceLabels
from vea_dist.data.labels import ImageLabel
from vea_dist.data.parquet_file import ParquetFile
from vea_dist.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

UNLABELLED = -1


class ParquetSource:
    """The rows of parquet files, each named by its image's path or else by its file and row.

    Args:
        locations: The files' paths or URLs.
    """

    def __init__(self, locations: list[str]) -> None:
        self._files = [ParquetFile(location) for location in locations]
        self.names = _create_names(self._files)
        if not self.names:
            raise InputError(f"There are no rows in {format_truncated_list(locations)}.")

    def iter_images(self, names: Iterable[str]) -> Iterator[SourceImage]:
        """Yield the images with `names`, reading only the row groups that contain one."""
        selected = set(names)
        for file, file_names in self._iter_files():
            row_groups = [
                index
                for index, rows in enumerate(file.row_groups)
                if not selected.isdisjoint(file_names[rows.start : rows.stop])
            ]
            if not row_groups:
                continue
            rows = (row for index in row_groups for row in file.row_groups[index])
            for row, content in zip(rows, file.iter_contents(row_groups), strict=True):
                if (name := file_names[row]) in selected:
                    location = f"{name} (row {row} of {file.location})"
                    yield SourceImage(name, location, partial(_require_content, content, location))

    def read_labels(self, classes: ClassIndex, skip_unlisted: bool) -> SourceLabels:
        """Read the column of labels. With a class list, named classes get its indices."""
        first, labels = self._files[0], list[int | None]()
        column = first.find_label_column()
        stored_names = first.read_class_names(column) if column else []
        for file in self._files:
            if file.find_label_column() != column or (
                column and file.read_class_names(column) != stored_names
            ):
                raise InputError(
                    f"{file.location} and {first.location} have different label columns or class "
                    "names. Select the files of one dataset."
                )
            values = file.iter_values(column) if column else [None] * file.row_count
            labels += (
                _parse_label(value, stored_names, classes, f"Row {row} of {file.location}")
                for row, value in enumerate(values)
            )
        unlabelled = [name for name, label in zip(self.names, labels, strict=True) if label is None]
        if len(unlabelled) == len(labels):
            cause = f"only -1 or null in its column {column}" if column else "no column named label"
            logger.warning("%s has %s.", first.location, cause)
            return SourceLabels([ImageLabel()] * len(labels), classes.names)
        if column != "label":
            logger.info("The labels are read from the column %s.", column)
        if unlabelled:
            problem = f"The column {column} is -1 or null for {format_truncated_list(unlabelled)}."
            if not skip_unlisted:
                raise InputError(f"{problem} Pass --skip-unlisted to skip those images.")
            logger.warning("%s Those images are skipped.", problem)
        return SourceLabels(
            [None if label is None else ImageLabel(label) for label in labels],
            classes.names or stored_names,
        )

    def list_class_directories(self) -> list[str]:
        """Return an empty list, since parquet files have no directories."""
        return []

    def _iter_files(self) -> Iterator[tuple[ParquetFile, list[str]]]:
        start = 0
        for file in self._files:
            yield file, self.names[start : start + file.row_count]
            start += file.row_count


def _create_names(files: list[ParquetFile]) -> list[str]:
    """Name each row by its path. A missing or repeated path gets the file's name and the row."""
    directory = posixpath.commonpath([posixpath.dirname(file.location) for file in files])
    stems = [
        posixpath.relpath(file.location, directory or ".").rpartition(".")[0] for file in files
    ]
    rows = [
        (f"{stem}-{row:06d}", path)
        for stem, file in zip(stems, files, strict=True)
        for row, path in enumerate(file.read_paths())
    ]
    counts = Counter(path for _, path in rows)
    names = [
        path if path and counts[path] == 1 else f"{row_name}{f'/{path}' if path else ''}"
        for row_name, path in rows
    ]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"The image paths {format_truncated_list(repeated)} in {files[0].location} are also "
            "the generated names of rows without a unique path. Rename the file."
        )
    return names


def _require_content(content: bytes | None, location: str) -> bytes:
    if content is None:
        raise InputError(f"{location} has no image bytes.")
    return content


def _parse_label(
    value: object, stored_names: list[str], classes: ClassIndex, position: str
) -> int | None:
    if value is None or value == UNLABELLED:
        return None
    if type(value) is int:
        class_count = len(stored_names or classes.names)
        if value < 0 or 0 < class_count <= value:
            last = f" to {class_count - 1}" if class_count else ""
            raise InputError(
                f"{position}: the label {value} is out of range; it counts from 0{last}."
            )
        if not (stored_names and classes.names) or stored_names == classes.names:
            return value
        value = stored_names[value]
    if not isinstance(value, str):
        raise InputError(f"{position}: the label {value!r} is neither an integer nor a class name.")
    if (index := classes.find_name(value)) is None:
        raise InputError(f"{position}: {classes.format_unknown_class_error(value)}")
    return index
