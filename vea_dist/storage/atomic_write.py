"""Atomic writes: an upload that is committed last, or a temporary file that is renamed."""

import contextlib
import os
import posixpath
import uuid
from collections.abc import Callable, Iterable

import tenacity
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from vea_dist.errors import InputError

TEMPORARY_SUFFIX = ".partial"
MAX_WRITE_ATTEMPTS = 20

type Content = bytes | Callable[[], Iterable[bytes]]  # a function returns chunks for each attempt


def write_file(system: AbstractFileSystem, path: str, content: Content, replace: bool) -> None:
    """Write `path` atomically. Unless `replace`, an existing file raises `FileExistsError`."""
    is_object_store = system.async_impl
    (_upload if is_object_store else _write_and_rename)(system, path, content, replace)


def _upload(system: AbstractFileSystem, path: str, content: Content, replace: bool) -> None:
    # Not one PUT: some servers keep an empty object when its connection drops.
    file = system.open(path, "wb" if replace else "xb", autocommit=False)
    try:
        with file:
            file.writelines(content() if callable(content) else [content])
        file.commit()
    except Exception as error:
        with contextlib.suppress(Exception):
            file.discard()
        if not replace and system.exists(path):  # which s3fs reports as a failed precondition
            raise FileExistsError(path) from error
        raise


# Another job's cleanup may remove the temporary file, or its directory while that is empty.
# The latter can also fail `makedirs` as a conflicting file does, which raises InputError.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type((FileNotFoundError, InputError)),
    wait=tenacity.wait_random(0, 0.02),
    stop=tenacity.stop_after_attempt(MAX_WRITE_ATTEMPTS),
    reraise=True,
)
def _write_and_rename(
    system: AbstractFileSystem, path: str, content: Content, replace: bool
) -> None:
    directory = posixpath.dirname(path)
    try:
        system.makedirs(directory, exist_ok=True)
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(f"Cannot create {directory}: it or a parent is a file.") from error
    temporary = posixpath.join(directory, f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    is_local_system = isinstance(system, LocalFileSystem)
    try:
        with system.open(temporary, "wb") as file:
            file.writelines(content() if callable(content) else [content])
            if is_local_system:
                file.flush()
                os.fsync(file.fileno())
        if is_local_system and not replace:
            # Mounts without hard links raise EPERM, ENOTSUP, ENOSYS or others. After EEXIST,
            # the check below raises too.
            with contextlib.suppress(OSError):
                return os.link(temporary, path)
        if not replace and system.exists(path):
            raise FileExistsError(path)
        (os.replace if is_local_system else system.mv)(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            system.rm_file(temporary)
