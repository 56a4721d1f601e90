"""A token that changes whenever a file is rewritten."""

import os
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from vea_dist.storage.clients import call_with_retry
from vea_dist.storage.json_document import hash_json

# The stores' names for a content hash, a revision or a modification time, in lower case.
_VERSION_FIELDS = (
    *("etag", "generation", "blob_id", "content-md5", "digest"),
    *("mtime", "lastmodified", "last_modified", "last-modified", "created"),
)


def get_file_version(location: str) -> str | None:
    """Return a hash of a file's size and version, or None if its store reports no version."""

    def read_fields(system: AbstractFileSystem, path: str) -> list[Any]:
        if isinstance(system, LocalFileSystem):
            status = os.stat(path)  # `cp -p` and `touch` can restore mtime, but not ctime
            return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        info = {name.lower(): value for name, value in system.info(path).items()}
        version = next(filter(None, map(info.get, _VERSION_FIELDS)), None)
        return [info["size"], str(version)] if version else []

    fields = call_with_retry(location, read_fields)
    return hash_json(fields)[:32] if fields else None
