"""Removes newly prepared shards if a command fails on invalid input before any attack."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from vea_dist.data.shard_directory import remove_shard_directory
from vea_dist.distributed.context import DistributedContext
from vea_dist.errors import InputError
from vea_dist.options.commands import PrepareOptions
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint import read_directory_fingerprint


@contextmanager
def discard_new_shards_on_error(
    preparations: Sequence[PrepareOptions],
    distributed: DistributedContext,
    has_stored_work: Callable[[], bool] = lambda: False,
) -> Iterator[None]:
    """On `InputError`, remove the shards that the block prepared, unless `has_stored_work()`.

    Otherwise their fingerprint would reject a rerun with corrected labels.
    """
    new_outputs = distributed.run_on_rank_zero(
        lambda: [
            options.out for options in preparations if not read_directory_fingerprint(options.out)
        ]
    )
    try:
        yield
    except InputError:
        if distributed.is_rank_zero and not has_stored_work():
            for output in filter(read_directory_fingerprint, new_outputs):
                remove_shard_directory(output)
                filesystem.remove(posixpath.dirname(output))  # only if it is empty
        raise
