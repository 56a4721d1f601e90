"""One parquet file of a Hugging Face dataset: its columns, read by row group."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vea_dist.errors import InputError, format_truncated_list
from vea_dist.storage import filesystem

BATCH_ROW_COUNT = 64
LABEL_COLUMNS = ("labels", "fine_label", "class", "class_label", "cls", "category", "target")


class _SeekableReader(filesystem.RangeReader):
    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}
        self.position = origins[whence] + offset
        return self.position


class ParquetFile:
    """A parquet file with a column of images. The constructor reads its footer alone.

    Args:
        location: The file's path or URL.

    Attributes:
        row_groups: The row indices of each row group.
        row_count: The number of rows.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        with self._open() as file:
            self._schema = file.schema_arrow
            counts = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        self.row_groups = [
            range(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)
        ]
        self.row_count = sum(counts)
        candidates = [field.name for field in self._schema if _has_field(field.type, "bytes")]
        if not (image_column := self._select_column("image", candidates, "images")):
            raise InputError(
                f"{location} has no column of images with a bytes field, such as image.bytes. Its "
                f"columns are {format_truncated_list(self._schema.names, max_count=10)}."
            )
        self._image_column = image_column

    def find_label_column(self) -> str | None:
        """Return the name of the column of labels, or None if there is none."""
        names = self._schema.names
        candidates = [name for name in names if name.lower() in ("label", *LABEL_COLUMNS)]
        candidates = candidates or [name for name in names if self.read_class_names(name)]
        return self._select_column("label", candidates, "labels")

    def read_class_names(self, column: str) -> list[str]:
        """Return the names of the `ClassLabel` feature `column`; empty if there are none."""
        try:
            metadata = json.loads((self._schema.metadata or {}).get(b"huggingface", "{}"))
            names = metadata.get("info", {}).get("features", {}).get(column, {})
            return list(map(str, names.get("names") or [])) if isinstance(names, dict) else []
        except (ValueError, AttributeError, TypeError) as error:
            raise InputError(f"{self.location} has invalid huggingface metadata.") from error

    def read_paths(self) -> list[str | None]:
        """Return each image's original path, or None where it is not stored."""
        if not _has_field(self._schema.field(self._image_column).type, "path"):
            return [None] * self.row_count
        return list(self._iter_image_field("path"))

    def iter_contents(self, row_groups: list[int]) -> Iterator[bytes | None]:
        """Yield the encoded images in `row_groups`, or None where a row has only a path."""
        return self._iter_image_field("bytes", row_groups)

    def iter_values(self, column: str, row_groups: list[int] | None = None) -> Iterator[Any]:
        """Yield the values of `column` in `row_groups`, or in the whole file."""
        with self._open() as file:
            for row_group in range(file.num_row_groups) if row_groups is None else row_groups:
                batches = file.iter_batches(
                    BATCH_ROW_COUNT, [row_group], [column], use_threads=False
                )
                for batch in batches:
                    yield from batch.column(0).to_pylist()

    def _iter_image_field(self, field: str, row_groups: list[int] | None = None) -> Iterator[Any]:
        for image in self.iter_values(f"{self._image_column}.{field}", row_groups):
            yield image and image[field]

    def _select_column(self, preferred: str, candidates: list[str], content: str) -> str | None:
        if preferred in candidates:
            return preferred
        if len(candidates) > 1:
            raise InputError(
                f"The {content} of {self.location} could be in any of the columns "
                f"{format_truncated_list(candidates)}. Rename the right one to {preferred}."
            )
        return next(iter(candidates), None)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            # With a buffer, pyarrow reads a column page by page instead of a whole row group.
            with pq.ParquetFile(
                _SeekableReader(self.location),
                buffer_size=filesystem.BLOCK_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as file:
                yield file
        except (filesystem.StorageError, MemoryError):
            raise
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.location} is not a readable parquet file: {error}") from error


def _has_field(column_type: pa.DataType, name: str) -> bool:
    return pa.types.is_struct(column_type) and column_type.get_field_index(name) >= 0
