"""The pipeline from Python.

Each function takes its command's options as keywords, with paths as `str` or `Path`, and `config`
for one or more YAML files. `surrogates` and `targets` are a list of names, or a mapping from a name
to a module that takes images in [0, 1], shape (B, 3, H, W). Invalid input raises `InputError`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vea_dist.commands.dispatch import run_command
from vea_dist.distributed.environment import detect_rank_info
from vea_dist.errors import InputError
from vea_dist.options.groups import DeviceOptions
from vea_dist.options.loader import load_options
from vea_dist.options.model import ModelSpec
from vea_dist.storage.audit_schemas import AuditResults
from vea_dist.storage.schemas import EvaluationResults, Manifest, TunedParameters

if TYPE_CHECKING:
    from vea_dist.commands.run import ExperimentResults


def prepare_shards(**options: Any) -> Manifest:
    """Convert images to shards, as `vea prepare` does.

    Args:
        **options: `source` and `out` are required.

    Returns:
        The manifest of the shards.
    """
    return _run("prepare", options)


def tune_parameters(**options: Any) -> TunedParameters | None:
    """Tune each surrogate's augmentation parameters, as `vea tune` does.

    Args:
        **options: `data`, `surrogates` and `out` are required.

    Returns:
        The parameters, or None if `only` is set and other surrogates are not tuned yet.
    """
    return _run("tune", options)


def attack_shards(**options: Any) -> Manifest:
    """Write adversarial shards, as `vea attack` does.

    Args:
        **options: `data`, `surrogates` and `out` are required.

    Returns:
        The manifest of the adversarial shards.
    """
    return _run("attack", options)


def evaluate_targets(**options: Any) -> EvaluationResults:
    """Score target models on adversarial images, as `vea evaluate` does.

    Args:
        **options: `data`, `targets` and `out` are required.

    Returns:
        The results. `results.targets[name].asr` is a target's attack success rate.
    """
    return _run("evaluate", options)


def run_experiment(**options: Any) -> "ExperimentResults":
    """Run all stages of an experiment, as `vea run` does.

    Args:
        **options: `source` or `data`, `surrogates`, `targets` and `out` are required.

    Returns:
        The results of each run of the grid, by the name of its directory in `out`.
    """
    return _run("run", options)


def audit_targets(**options: Any) -> AuditResults:
    """Measure robust accuracy with controls, as `vea audit` does.

    Args:
        **options: `source` or `data`, `targets` and `out` are required.

    Returns:
        The content of `audit.json`. A gate that does not pass is in `gate`, and raises no error.
    """
    return _run("audit", options)


def _run(command: str, keywords: dict[str, Any]) -> Any:
    modules: dict[str, Any] = {}
    for role in ("surrogates", "targets"):
        if isinstance(named_modules := keywords.get(role), Mapping):
            keywords[role] = list(named_modules)
            for name, module in named_modules.items():
                if modules.setdefault(str(name), module) is not module:
                    raise InputError(
                        f"surrogates and targets have different models named {name!r}."
                    )
    options = load_options(command, keywords)
    if isinstance(options, DeviceOptions):
        for name, module in modules.items():
            options.models[name] = replace(options.models.get(name, ModelSpec()), instance=module)
        # Worker processes import the caller's script again, so they start on request only.
        if options.devices is None and detect_rank_info(None) is None:
            options.devices = 1
    return run_command(command, options)
