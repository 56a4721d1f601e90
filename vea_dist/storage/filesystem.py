"""File access by path or fsspec URL (a "location"), with retries and atomic writes."""

import contextlib
import errno
import hashlib
import io
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from vea_dist.errors import InputError
from vea_dist.storage.atomic_write import TEMPORARY_SUFFIX, write_file
from vea_dist.storage.clients import (
    AccessDeniedError,
    NotFoundError,
    call_with_retry,
    has_protocol,
    resolve_location,
)
from vea_dist.storage.clients import StorageError as StorageError

BLOCK_BYTES = 4 << 20


def join(directory: str, *names: str) -> str:
    """Join `names` to the path or URL `directory`."""
    return posixpath.join(directory, *names)


def get_sidecar_path(location: str, suffix: str) -> str:
    """Return `location` with `suffix` in place of ".json", such as `params.journal`."""
    return location.removesuffix(".json") + suffix


def is_temporary_name(name: str) -> bool:
    """Return whether the base name `name` is that of an atomic write's temporary file."""
    return re.fullmatch(rf"\.[0-9a-f]{{32}}{re.escape(TEMPORARY_SUFFIX)}", name) is not None


def is_local(location: str) -> bool:
    """Return whether `location` is on the local file system."""
    return isinstance(resolve_location(location)[0], LocalFileSystem)


def make_absolute(location: str) -> str:
    """Return the absolute path of a local `location`, or a URL unchanged."""
    return resolve_location(location)[1] if is_local(location) else location


def get_min_write_interval(location: str) -> float:
    """Return the seconds that the store requires between two writes to `location`."""
    return 1 if has_protocol(resolve_location(location)[0], "gs") else 0


def _get_info(location: str) -> dict[str, Any]:
    try:
        return call_with_retry(location, lambda system, path: system.info(path))
    except NotFoundError:
        return {}
    except AccessDeniedError:
        # A bucket that forbids listing denies a missing name. The expanded names decide instead.
        if re.search(r"\{.*(,|\.\.).*\}", location) and not is_local(location):
            return {}
        raise


def exists(location: str) -> bool:
    """Return whether `location` is an existing file or directory."""
    return bool(_get_info(location))


def is_file(location: str) -> bool:
    """Return whether `location` is an existing file."""
    return _get_info(location).get("type") == "file"


def is_accessible_file(location: str) -> bool:
    """As `is_file`, but False if a server denies access, as some do for every missing name."""
    try:
        return is_file(location)
    except AccessDeniedError:
        if is_local(location):
            raise
        return False


def is_directory(location: str) -> bool:
    """Return whether `location` is an existing directory."""
    return _get_info(location).get("type") == "directory"


def list_file_sizes(directory: str) -> dict[str, int]:
    """Return the byte size of each file directly in `directory`, by name; empty if missing."""
    return {name: info["size"] for name, info in _list_files(directory).items()}


def list_etags(directory: str) -> dict[str, str]:
    """Return the S3 ETag of each file directly in `directory`, by name; "" on other stores."""
    return {name: info.get("ETag", "").strip('"') for name, info in _list_files(directory).items()}


def _list_files(directory: str) -> dict[str, dict[str, Any]]:
    def list_entries(system: AbstractFileSystem, path: str) -> list[dict[str, Any]]:
        try:
            return system.ls(path, detail=True)
        except FileNotFoundError:
            return []

    entries = call_with_retry(directory, list_entries)
    return {posixpath.basename(e["name"]): e for e in entries if e["type"] != "directory"}


def walk(directory: str, exclude: Callable[[str], bool] = lambda name: False) -> list[str]:
    """List files recursively. A dangling symlink raises `InputError`.

    Args:
        directory: The root directory's path or URL.
        exclude: Whether to omit a file or directory, given its base name.

    Returns:
        The sorted paths, relative to `directory`.
    """

    def list_names(system: AbstractFileSystem, path: str) -> list[str]:
        if isinstance(system, LocalFileSystem):  # whose `find` omits symlinked directories
            entries = list(_iter_local_files(path, exclude))
        else:
            entries = system.find(path)
        relative = (posixpath.relpath(name, path) for name in entries)
        return sorted(name for name in relative if not any(map(exclude, name.split("/"))))

    return call_with_retry(directory, list_names)


def _iter_local_files(
    directory: str, exclude: Callable[[str], bool], ancestors: tuple[str, ...] = ()
) -> Iterator[str]:
    if (real_path := os.path.realpath(directory)) in ancestors:  # a symlink cycle
        return
    for entry in [entry for entry in os.scandir(directory) if not exclude(entry.name)]:
        if entry.is_symlink() and not os.path.exists(entry.path):
            raise InputError(
                f"{entry.path} is a dangling symlink: {os.readlink(entry.path)} does not exist."
            )
        if entry.is_dir():
            with contextlib.suppress(FileNotFoundError):  # another job removed the directory
                yield from _iter_local_files(entry.path, exclude, (*ancestors, real_path))
        else:
            yield entry.path


def glob(pattern: str) -> list[str]:
    """Return the sorted paths or URLs that match `pattern`."""
    wildcards = r"[*[]" if has_protocol(resolve_location(pattern)[0], "http") else r"[*[?]"

    def list_matches(system: AbstractFileSystem, path: str) -> list[str]:
        if isinstance(system, LocalFileSystem):
            return sorted(system.glob(path))
        # fsspec rewrites the protocol, host and Azure container at the start of each match.
        url_start, path_start = (re.split(wildcards, text)[0] for text in (pattern, path))
        return sorted(url_start + match.removeprefix(path_start) for match in system.glob(path))

    if not is_local(pattern) and not re.search(wildcards, pattern):
        return [pattern] if exists(pattern) else []  # fsspec takes any HTTP error for no match
    return call_with_retry(pattern, list_matches)


def get_size(location: str) -> int:
    """Return the size in bytes of the file at `location`."""
    return call_with_retry(location, lambda system, path: system.size(path))


def read(location: str, limit: int | None = None) -> bytes:
    """Read a whole file.

    Args:
        location: The file's path or URL.
        limit: The maximum size in bytes; a larger file raises `InputError`.

    Returns:
        The content.
    """

    def read_content(system: AbstractFileSystem, path: str) -> bytes:
        if limit is None:
            return system.cat_file(path)
        # With a range, s3fs makes one request instead of three.
        byte_range = {"start": 0, "end": limit + 1} if has_protocol(system, "s3") else {}
        is_too_large = not byte_range and (system.size(path) or 0) > limit
        if is_too_large or len(content := system.cat_file(path, **byte_range)) > limit:
            raise InputError(f"{location} exceeds the size limit of {limit >> 20} MiB.")
        return content

    return call_with_retry(location, read_content)


def read_if_file(location: str) -> bytes | None:
    """Return the content at `location`, or None if it is not a file or was just removed."""

    def read_content(system: AbstractFileSystem, path: str) -> bytes | None:
        try:
            return system.cat_file(path)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None

    return call_with_retry(location, read_content)


def read_range(location: str, start: int, end: int) -> bytes:
    """Read the bytes of a file from offset `start` up to `end`, and download no others."""

    def read_content(system: AbstractFileSystem, path: str) -> bytes:
        # The Hub's client opens a file for each range, which would read ahead by 5 MiB.
        options = {"cache_type": "none"} if has_protocol(system, "hf") else {}
        return system.cat_file(path, start=start, end=end, **options)

    return call_with_retry(location, read_content)


class RangeReader(io.RawIOBase):
    """A sequential reader that retries one range if a connection drops.

    Args:
        location: The file's path or URL.
    """

    def __init__(self, location: str) -> None:
        self.location, self.size, self.position = location, get_size(location), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        start, end = self.position, min(self.position + len(buffer), self.size)
        if start >= end:
            return 0
        block = read_range(self.location, start, end)
        if len(block) > end - start:
            raise InputError(f"The server of {self.location} does not support range requests.")
        buffer[: len(block)] = block
        self.position += len(block)
        return len(block)


class HashingRangeReader(RangeReader):
    """A `RangeReader` that hashes its bytes."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.sha256 = hashlib.sha256()

    def readinto(self, buffer: Any) -> int:
        byte_count = super().readinto(buffer)
        self.sha256.update(buffer[:byte_count])
        return byte_count


def write_atomic(location: str, content: bytes) -> None:
    """Write `content` to `location` atomically, replacing any existing file."""
    call_with_retry(location, lambda system, path: write_file(system, path, content, replace=True))


def write_atomic_or_empty(location: str, content: bytes) -> None:
    """As `write_atomic`, in one S3 request instead of three. A failure may leave an empty file."""
    if has_protocol(resolve_location(location)[0], "s3"):
        call_with_retry(location, lambda system, path: system.pipe_file(path, content))
    else:
        write_atomic(location, content)


def create_exclusive(location: str, content: bytes) -> bool:
    """Create a file atomically unless it exists.

    Args:
        location: The file's path or URL.
        content: The bytes to write.

    Returns:
        Whether this call created it. Exactly one of several concurrent writers gets True.
    """
    try:
        call_with_retry(
            location, lambda system, path: write_file(system, path, content, replace=False)
        )
    except FileExistsError:
        return False
    return True


def remove(location: str) -> None:
    """Delete the file or empty directory at `location`, if it exists."""

    def delete(system: AbstractFileSystem, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if not system.isdir(path):
                system.rm_file(path)
            elif not system.async_impl and not system.ls(path):
                try:
                    system.rmdir(path)
                except OSError as error:
                    if error.errno != errno.ENOTEMPTY:  # another job has just written to it
                        raise

    call_with_retry(location, delete)
