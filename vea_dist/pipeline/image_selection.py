"""`only_correct`: the images that every model classifies correctly."""

import logging
import random
from collections.abc import Sequence

from vea_dist.data.dataset import ShardDataset
from vea_dist.errors import InputError
from vea_dist.options.commands import AuditOptions, RunOptions
from vea_dist.pipeline.prediction import predict_with_models
from vea_dist.pipeline.run_context import RunContext
from vea_dist.storage import filesystem

logger = logging.getLogger(__name__)

MIN_ROUND_SIZE = 32


def select_correct_images(
    dataset: ShardDataset,
    surrogates: Sequence[str],
    options: AuditOptions | RunOptions,
    context: RunContext,
) -> list[str]:
    """Return the keys of up to `options.limit` images that `surrogates` and all targets get right.

    Images are predicted in a fixed random order, until there are enough. Without labels, an image
    is right if the models agree on it.
    """
    names = list(dict.fromkeys([*(() if options.ignore_labels else surrogates), *options.targets]))
    labels = {entry.key: entry.label for entry in dataset.entries}
    order = random.Random("only_correct").sample(sorted(labels), len(labels))
    limit, directory = options.limit or len(order), filesystem.join(options.out, "selection")
    correct: set[str] = set()
    start = 0
    while start < len(order) and len(correct) < limit:
        keys = sorted(order[start : start + max(limit - len(correct), MIN_ROUND_SIZE)])
        classes = predict_with_models(
            dataset, keys, names, options.seed, directory, options.batch_size, context
        )
        for key, *row in zip(keys, *classes.values(), strict=True):
            if len({*row, labels[key]} - {None}) == 1:
                correct.add(key)
        start += len(keys)
    if not correct:
        raise InputError(f"only_correct leaves no image that all of {', '.join(names)} get right.")
    logger.info("Every model is right on %d of %d images.", len(correct), start)
    return sorted([key for key in order if key in correct][:limit])
