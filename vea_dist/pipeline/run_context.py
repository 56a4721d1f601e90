"""What a command's stages share, so that a grid loads, indexes and scores nothing twice."""

import os
import posixpath
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from lightning.pytorch.callbacks import Callback, LambdaCallback
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from vea_dist.attacks.attack import Attack
from vea_dist.data.shard_indexer import ShardIndexer
from vea_dist.distributed.context import DistributedContext
from vea_dist.errors import InputError
from vea_dist.image_size import Size
from vea_dist.options.commands import AttackOptions, EvaluateOptions, TuneOptions
from vea_dist.options.groups import DeviceOptions, ModelOptions
from vea_dist.options.model import ModelSpec
from vea_dist.pipeline.model_cache import ModelCache
from vea_dist.storage import filesystem

if TYPE_CHECKING:
    from vea_dist.pipeline.evaluation_module import DatasetPredictions


@dataclass
class RunContext:
    """The process group, the Lightning logger and the caches of one command."""

    distributed: DistributedContext
    models: ModelCache
    logger: Logger | None = None
    size_models: Sequence[str] = ()  # the models whose common input size is the default `size`
    clean_predictions: "dict[str, DatasetPredictions]" = field(default_factory=dict)
    checked_models: set[tuple[str, str]] = field(default_factory=set)  # (name, dataset hash)
    indexer: ShardIndexer = field(default_factory=ShardIndexer)

    @classmethod
    def from_options(cls, options: DeviceOptions, distributed: DistributedContext) -> Self:
        indexer = _create_indexer(options, distributed)
        return cls(distributed, ModelCache(options), _create_logger(options), indexer=indexer)

    @classmethod
    def from_attack(cls, attack: Attack, distributed: DistributedContext) -> Self:
        specs = {each.name: ModelSpec(instance=each.original) for each in attack.surrogates}
        return cls(distributed, ModelCache(ModelOptions(models=specs)))

    def get_default_size(self) -> Size | None:
        return self.models.get_common_input_size(self.size_models)

    def create_index_callback(self) -> Callback:
        """Return a callback that saves the indices. List it after the callback that writes."""
        return LambdaCallback(on_predict_batch_end=lambda *_, **__: self.indexer.save())


def _create_indexer(options: Any, distributed: DistributedContext) -> ShardIndexer:
    """Keep the indices beside the output, and reuse those of the stage that wrote the input."""

    def map_partitions(function: Callable[[Sequence[Any]], list[Any]], items: Any) -> list[Any]:
        local_items = distributed.partition_for_rank(items)
        return list(
            chain.from_iterable(distributed.run_on_all_ranks(lambda: function(local_items)))
        )

    is_file = isinstance(options, TuneOptions | EvaluateOptions)
    directories = [posixpath.dirname(options.out) or "." if is_file else options.out]
    if isinstance(options, AttackOptions) and options.params:
        directories.append(posixpath.dirname(options.params) or ".")
    if isinstance(options, EvaluateOptions):
        directories.append(options.data)
    return ShardIndexer(directories, map_partitions, distributed.is_rank_zero)


def _create_logger(options: Any) -> Logger | None:
    if not isinstance(options.logger, str):
        return options.logger
    out_is_file = not hasattr(options, "shard_size")  # a parameters file or a results file
    directory = filesystem.get_sidecar_path(options.out, ".logs" if out_is_file else "/logs")
    version = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"  # jobs may share `out`
    try:
        logger_class = CSVLogger if options.logger == "csv" else TensorBoardLogger
        return logger_class(directory, name="", version=version)
    except ModuleNotFoundError as error:
        raise InputError("logger=tensorboard needs the extra `vea-dist[tensorboard]`.") from error
