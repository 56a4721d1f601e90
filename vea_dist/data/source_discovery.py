"""Resolve the option `source` to a directory of images or to parquet files."""

import logging
import posixpath
import re
from importlib.util import find_spec

from vea_dist.data.directory_source import DirectorySource
from vea_dist.data.image_directory import find_images, get_suffix, is_hidden, remove_suffix
from vea_dist.data.image_source import ImageSource
from vea_dist.data.shard_discovery import expand_pattern
from vea_dist.errors import InputError, format_truncated_list
from vea_dist.storage import filesystem

logger = logging.getLogger(__name__)

_HUB_SHARD_NAME = re.compile(r"-\d{5}-of-\d{5}[^/]*$")


def open_source(location: str) -> ImageSource:
    """List a source's images, without reading them.

    Args:
        location: A directory of images, or a directory, file or pattern of parquet files.

    Returns:
        The source.
    """
    if not filesystem.is_directory(location):
        return _open_parquet_files(_match_parquet_files(location))
    file_names = filesystem.walk(location, exclude=is_hidden)
    parquet_names = list(filter(_is_parquet, file_names))
    image_names = [name for name in file_names if remove_suffix(name) != name]
    locations = [filesystem.join(location, name) for name in parquet_names]
    if image_names and any(map(_HUB_SHARD_NAME.search, parquet_names)):
        raise InputError(
            f"{location} contains both images ({format_truncated_list(image_names)}) and parquet "
            "files. Set source to a directory of images alone, or to a pattern such as "
            f"'{_list_split_patterns(locations)[0]}'."
        )
    if image_names or not parquet_names:
        return DirectorySource(location, *find_images(location, file_names))
    if len(patterns := _list_split_patterns(locations)) > 1:
        raise InputError(
            f"{location} mixes several splits. Select one by setting source to its pattern, in "
            f"quotes: {format_truncated_list(patterns, max_count=6)}."
        )
    return _open_parquet_files(locations)


def _is_parquet(name: str) -> bool:
    return get_suffix(name) == "parquet"


def _match_parquet_files(pattern: str) -> list[str]:
    locations = sorted(set(expand_pattern(pattern)))
    if others := [location for location in locations if not _is_parquet(location)]:
        raise InputError(
            f"source={pattern} is not a directory, so it must select .parquet files only, but it "
            f"selects {format_truncated_list(others)}."
        )
    if len(splits := _list_split_patterns(locations)) > 1:
        logger.warning("source selects several splits: %s.", format_truncated_list(splits))
    return locations


def _list_split_patterns(locations: list[str]) -> list[str]:
    """Return a glob for each group of files whose names differ only from a shard number on."""
    patterns = set()
    for directory, name in map(posixpath.split, locations):
        match = re.match(r"(|.*?[-_.])\d+(?=-|\.parquet$)", name, re.IGNORECASE)
        patterns.add(filesystem.join(directory, f"{match[1]}*.parquet" if match else name))
    return sorted(patterns)


def _open_parquet_files(locations: list[str]) -> ImageSource:
    if not find_spec("pyarrow"):
        raise InputError(f"{locations[0]} needs the parquet extra: pip install 'vea-dist[parquet]'")
    from vea_dist.data.parquet_source import ParquetSource

    return ParquetSource(locations)
