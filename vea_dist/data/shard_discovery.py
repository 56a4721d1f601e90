"""Resolve a location to its shards, and to the manifest that describes them."""

import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from braceexpand import braceexpand

from vea_dist.data.image_directory import is_hidden
from vea_dist.data.shard_directory import SHARD_NAME_PATTERN
from vea_dist.errors import InputError, format_truncated_list
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint import FINGERPRINT_FILE, PROGRESS_DIRECTORY
from vea_dist.storage.json_document import read_json
from vea_dist.storage.schemas import MANIFEST_FILE, Manifest, ShardInfo

logger = logging.getLogger(__name__)

SHARD_SUFFIXES = (
    *(".tar", ".tgz", ".tbz", ".tbz2", ".tb2", ".txz", ".tzst"),
    *(f".tar.{suffix}" for suffix in ("gz", "bz2", "xz", "lzma", "zst", "zstd")),
)
# Matches lower-case names of other archives and of parts of archives, but not of sidecar files
# such as a.tar.sha256 and labels.csv.gz.
_UNREADABLE_ARCHIVE = re.compile(
    r"\.(zip|7z|rar|cpio|tlz|tlz4|tzo|taz)(\.\d+)?$"
    r"|\.(tar|tgz)(\.\w+)?\.(lz4?|lzo|z|br|sz|gpg|enc|\d+|a[a-z]|part[\w-]*|crdownload)$"
    r"|(^|/)[^./]+\.(gz|bz2|xz|zst|lz4)$"
)


class ShardReference(NamedTuple):
    """A shard's location, with the count and checksum that it must have."""

    location: str
    expected: ShardInfo | None = None  # its entry in the manifest


def resolve_shards(location: str) -> tuple[Manifest | None, list[ShardReference]]:
    """Find the shards at a location.

    Args:
        location: A directory, a manifest, a shard, or a glob or brace pattern.

    Returns:
        The manifest that describes the shards, or None, and the shards in order.
    """
    if is_explicit := posixpath.basename(location) == MANIFEST_FILE:
        location = posixpath.dirname(location) or "."
    elif not (_has_manifest(location) or filesystem.is_directory(location)):
        return _attach_manifest(expand_pattern(location))
    manifest = _read_manifest(location, is_explicit)
    shards = {shard.name: shard for shard in manifest.shards} if manifest else {}
    names = [shard.name for shard in manifest.shards] if manifest else _list_shards(location)
    return manifest, [
        ShardReference(filesystem.join(location, name), shards.get(name)) for name in names
    ]


def _has_manifest(location: str) -> bool:
    """Look for the manifest by name, since HTTP servers and some buckets list no directories."""
    if re.search(r"[*?{]", location) or location.lower().endswith(SHARD_SUFFIXES):
        return False
    return filesystem.is_accessible_file(filesystem.join(location, MANIFEST_FILE))


def _list_shards(directory: str) -> list[str]:
    """List the shards in a directory without a manifest. Other archives raise `InputError`."""
    names = filesystem.walk(directory, exclude=is_hidden)
    outputs = tuple(_find_run_outputs(directory, names))
    names = [name for name in names if not name.startswith(outputs)]
    if unreadable := [name for name in names if _UNREADABLE_ARCHIVE.search(name.lower())]:
        raise InputError(
            f"{directory} contains archives that cannot be read as shards: "
            f"{format_truncated_list(unreadable)}. Repack them as .tar, or select the shards with "
            f"a pattern such as {filesystem.join(directory, '*.tar')}."
        )
    locations = [name for name in names if name.lower().endswith(SHARD_SUFFIXES)]
    if nested := [name for name in locations if "/" in name]:  # which may be other splits
        raise InputError(
            f"{directory} contains shards in subdirectories: {format_truncated_list(nested)}. Name "
            "one subdirectory, or select the shards with a pattern such as "
            f"{filesystem.join(directory, '**/*.tar*')}."
        )
    if not locations:
        hint = f"Did you mean {format_truncated_list(outputs)} in it?" if outputs else ""
        raise InputError(f"{directory} holds no .tar shards. {hint or 'Run `vea prepare` first.'}")
    return locations


def _find_run_outputs(directory: str, names: Sequence[str]) -> Iterator[str]:
    """Yield the prefixes of the subdirectories that a run on `directory` may have written."""
    suffix = f"/{PROGRESS_DIRECTORY}/{FINGERPRINT_FILE}"
    for output in (name.removesuffix(suffix) for name in names if name.endswith(suffix)):
        manifest = Manifest.read_if_exists(filesystem.join(directory, output, MANIFEST_FILE))
        if not manifest or manifest.attack or posixpath.basename(output) == "tuning-set":
            yield f"{output}/"


def _read_manifest(directory: str, is_explicit: bool = False) -> Manifest | None:
    """Read the manifest. Another tool's is ignored, unless explicit or beside a fingerprint."""
    location = filesystem.join(directory, MANIFEST_FILE)
    fingerprint_path = filesystem.join(directory, PROGRESS_DIRECTORY, FINGERPRINT_FILE)
    has_fingerprint = filesystem.is_accessible_file(fingerprint_path)
    if not filesystem.is_accessible_file(location):
        if has_fingerprint:
            raise InputError(f"{directory} is unfinished. Rerun the command that created it.")
        if not is_explicit:
            return None
    values = read_json(location)
    if not (is_explicit or has_fingerprint) and _is_foreign_manifest(values):
        logger.warning("Ignoring %s, which another tool wrote.", location)
        return None
    manifest = Manifest.validate_document(values, location)
    if manifest.count != (total := sum(shard.count for shard in manifest.shards)):
        raise InputError(
            f"Invalid manifest {location}: count={manifest.count}, but its shards sum to {total}."
        )
    return manifest


def _is_foreign_manifest(manifest: object) -> bool:
    """Return whether another tool wrote it. An empty or similar one may be corrupt instead."""
    keys = manifest.keys() if isinstance(manifest, dict) else set()
    return bool(manifest) and len(keys & {"settings", "versions", "shard_size", "attack"}) < 2


def _attach_manifest(paths: list[str]) -> tuple[Manifest | None, list[ShardReference]]:
    """Find the manifest of shards selected by a pattern, so that its settings still apply."""
    directories = {posixpath.dirname(path) or "." for path in paths}
    outputs = {posixpath.dirname(path) or "." for path in filter(SHARD_NAME_PATTERN.search, paths)}
    manifests = [manifest for output in sorted(outputs) if (manifest := _read_manifest(output))]
    if len(directories) == 1 and manifests:
        shards = {shard.name: shard for shard in manifests[0].shards}
        references = [ShardReference(path, shards.get(posixpath.basename(path))) for path in paths]
        if all(reference.expected for reference in references):
            return manifests[0], references
    if any(manifest.attack for manifest in manifests):
        raise InputError(f"Select the shards of only one attack, such as those in {min(outputs)}.")
    return None, [ShardReference(path) for path in paths]


def expand_pattern(pattern: str) -> list[str]:
    """Return the locations that the file name, glob or brace pattern `pattern` matches."""
    if filesystem.is_file(pattern):
        return [pattern]
    try:
        names = braceexpand(pattern)
    except ValueError as error:
        raise InputError(f"{pattern} does not exist, and its braces do not match.") from error
    locations = []
    for name in names:
        if not (matches := filesystem.glob(name)):
            raise InputError(f"{name} does not exist.")
        locations += matches
    return locations
