"""Measure the robustness of an image classifier to transfer attacks."""

from importlib import import_module
from typing import TYPE_CHECKING

from vea_dist.errors import InputError

if TYPE_CHECKING:
    from vea_dist.api import (
        attack_shards,
        audit_targets,
        evaluate_targets,
        prepare_shards,
        run_experiment,
        tune_parameters,
    )
    from vea_dist.attacks.attack import Attack
    from vea_dist.attacks.method import Method
    from vea_dist.models.loading import load_model
    from vea_dist.pipeline.attack_module import AttackModule
    from vea_dist.pipeline.datamodule import ShardDataModule
    from vea_dist.pipeline.shard_writer import ShardWriter

__version__ = "0.1.0"

__all__ = [
    "Attack",
    "AttackModule",
    "InputError",
    "Method",
    "ShardDataModule",
    "ShardWriter",
    "attack_shards",
    "audit_targets",
    "evaluate_targets",
    "load_model",
    "prepare_shards",
    "run_experiment",
    "tune_parameters",
]

# Each name is imported on first use, so that `vea --help` does not wait for torch. The others
# are in `api`.
_MODULES = {
    "Attack": "attacks.attack",
    "AttackModule": "pipeline.attack_module",
    "Method": "attacks.method",
    "ShardDataModule": "pipeline.datamodule",
    "ShardWriter": "pipeline.shard_writer",
    "load_model": "models.loading",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
