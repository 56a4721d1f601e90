"""Locate the members of an uncompressed tar file, ten times as fast as `tarfile` does."""

import io
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from vea_dist.data import images
from vea_dist.storage import filesystem

_BLOCK = tarfile.BLOCKSIZE
_EMPTY_BLOCK = bytes(_BLOCK)


class UnsupportedTarError(Exception):
    """The file is compressed, damaged or unusual. `tarfile` must read it, or name its fault."""


class Member(NamedTuple):
    """A regular file, and the byte range of its headers, content and padding."""

    name: str
    content: bytes
    start: int
    end: int


def iter_members(file: io.BufferedIOBase, is_needed: Callable[[str], bool]) -> Iterator[Member]:
    """Yield the regular files up to the first empty block or the end of `file`.

    Args:
        file: The archive, or a range of it that starts at a header.
        is_needed: Whether to read a member's content, given its name. Otherwise it is empty.
    """
    start, end, long_name = 0, 0, ""
    while (header := file.read(_BLOCK)) and header != _EMPTY_BLOCK:
        name, size, kind = _parse_header(header)
        name, padded_size = long_name or name, size + -size % _BLOCK
        end += _BLOCK + padded_size
        if kind == tarfile.XHDTYPE:
            long_name = _parse_pax_path(file.read(padded_size)[:size]) or long_name
            continue
        if kind == tarfile.GNUTYPE_LONGNAME:
            long_name = _decode_field(file.read(padded_size))
            continue
        if kind == tarfile.REGTYPE:
            content = b""
            if is_needed(name):
                content = file.read(padded_size)[:size]
                if len(content) < size:
                    raise UnsupportedTarError
            elif file.seekable():
                file.seek(padded_size, io.SEEK_CUR)
            else:
                file.read(padded_size)
            yield Member(name, content, start, end)
        elif kind != tarfile.DIRTYPE or size:
            raise UnsupportedTarError
        start, long_name = end, ""


def check_end_of_archive(file: io.BufferedIOBase) -> None:
    """After `iter_members`, require the second empty block, and only zeros after it."""
    blocks = iter(lambda: file.read(filesystem.BLOCK_BYTES), b"")
    if file.read(_BLOCK) != _EMPTY_BLOCK or any(block.strip(b"\0") for block in blocks):
        raise UnsupportedTarError


def _parse_header(header: bytes) -> tuple[str, int, bytes]:
    """Return the name, size and type flag."""
    try:
        size, checksum = (
            int(field.rstrip(b"\0 "), 8) for field in (header[124:136], header[148:156])
        )
    except ValueError as error:
        raise UnsupportedTarError from error
    # Adler-32's low half is the sum of the bytes. The checksum counts its own field as spaces.
    total = (zlib.adler32(header, 0) & 0xFFFF) - sum(header[148:156]) + 8 * ord(" ")
    if len(header) < _BLOCK or total != checksum or not 0 <= size <= images.MAX_BYTES:
        raise UnsupportedTarError
    name = _decode_field(header[:100])
    return (
        f"{_decode_field(header[345:500])}/{name}" if header[345] else name,
        size,
        header[156:157],
    )


def _decode_field(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])


def _parse_pax_path(records: bytes) -> str:
    """Return the value of the record `path`, or "" if there is none."""
    if b" size=" in records or b" GNU.sparse" in records or b" hdrcharset=" in records:
        raise UnsupportedTarError
    path = ""
    try:
        while b" path=" in records:
            length, _, rest = records.partition(b" ")
            if not 5 <= int(length) <= len(records):
                raise UnsupportedTarError
            if rest.startswith(b"path="):
                path = records[: int(length) - 1].partition(b"=")[2].decode()
            records = records[int(length) :]
    except ValueError as error:
        raise UnsupportedTarError from error
    return path
