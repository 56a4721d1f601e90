"""Runners, which apply a `Method` subclass or a user's attack function in batches."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vea_dist import rng
from vea_dist.attacks.constraints import NormConstraint
from vea_dist.attacks.criterion import Criterion
from vea_dist.attacks.ensemble import Ensemble
from vea_dist.attacks.method import Augmentations, Method, ProgressCallback
from vea_dist.attacks.stats import AttackStats
from vea_dist.attacks.validation import validate_method_output
from vea_dist.errors import InputError
from vea_dist.models.classifier import set_evaluation_mode
from vea_dist.options.attack import AttackSettings, Params
from vea_dist.options.methods import MethodOptions
from vea_dist.runtime.batching import AdaptiveBatcher
from vea_dist.surrogates.converters import add_batch_norm_workaround
from vea_dist.surrogates.surrogate import Surrogate


@dataclass(frozen=True)
class MethodRunner(ABC):
    """A method with its settings and arguments.

    Attributes:
        settings: The attack's settings.
        arguments: The keyword arguments of the function, or of the class's `__init__`.
        description: What `Attack.describe_method` returns.
        allows_unchanged_images: Whether an unchanged image is a valid result instead of a failure.
    """

    settings: AttackSettings
    arguments: dict[str, Any]
    description: dict[str, Any]
    allows_unchanged_images: ClassVar[bool] = False

    @property
    def allows_int8(self) -> bool:
        """Whether `precision="auto"` may select int8."""
        return False

    def get_default_augmentations(self) -> Augmentations:
        """Return the augmentations that each surrogate needs, with their default parameters."""
        return {}

    def run(
        self,
        surrogates: Sequence[Surrogate],
        params: Params,
        clean: Tensor,
        criterion: Criterion,
        constraint: NormConstraint,
        keys: Sequence[str],
        batcher: AdaptiveBatcher,
        on_progress: ProgressCallback | None = None,
    ) -> tuple[Tensor, AttackStats]:
        """Attack validated images, shape (B, 3, H, W), on verified surrogates.

        Returns:
            The adversarial images, NaN for each whose gradient was not finite, and the statistics.
        """
        stats, settings = AttackStats(), self.settings

        def attack_batch(rows: slice) -> Tensor:
            batch_criterion = replace(criterion, classes=criterion.classes[rows])
            ensemble = Ensemble(
                surrogates, batch_criterion, keys[rows], settings, constraint, params, batcher.size
            )
            seeded = rng.seed_global_generators(clean.device, settings.seed, "method", *keys[rows])
            with nullcontext() if settings.is_builtin_method else seeded:
                adversarial = self._run_batch(
                    ensemble, clean[rows], on_progress or (lambda _: None)
                )
            stats.add(ensemble.stats)
            return adversarial

        return batcher.map(attack_batch, len(clean)), stats

    @abstractmethod
    def _run_batch(
        self, ensemble: Ensemble, clean: Tensor, on_progress: ProgressCallback
    ) -> Tensor:
        """Return the adversarial images of one batch."""


@dataclass(frozen=True)
class ClassRunner(MethodRunner):
    """Runs the step loop, with a new instance of `method_class` for each batch."""

    method_class: type[Method]
    options: MethodOptions

    @property
    def allows_int8(self) -> bool:
        return self.method_class.allows_int8

    def get_default_augmentations(self) -> Augmentations:
        return self.method_class.get_default_augmentations(self.options, self.settings.targeted)

    def _run_batch(
        self, ensemble: Ensemble, clean: Tensor, on_progress: ProgressCallback
    ) -> Tensor:
        method = self.method_class.create(ensemble, clean, self.options, self.arguments)
        return method.run(on_progress)


@dataclass(frozen=True)
class FunctionRunner(MethodRunner):
    """Calls `function(models, images, labels, epsilon, **arguments)` and projects its output."""

    function: Callable[..., object]
    allows_unchanged_images: ClassVar[bool] = True  # many attacks skip misclassified images

    def _run_batch(
        self, ensemble: Ensemble, clean: Tensor, on_progress: ProgressCallback
    ) -> Tensor:
        name, epsilon = self.settings.method_name, self.settings.resolved_epsilon
        # New copies for each batch, because attack libraries leave their hooks on a model.
        models = [_copy_model(ensemble, index, clean.device) for index in ensemble.indices]
        images, labels = clean.to(torch.float32, copy=True), ensemble.criterion.classes.clone()
        output = self.function(models, images, labels, epsilon, **self.arguments)
        adversarial = validate_method_output(output, clean, f"Method {name}")
        if not adversarial.isfinite().all():
            raise InputError(f"Method {name} returned NaN or infinite values.")
        on_progress(len(clean))
        return ensemble.constraint.project(adversarial, clean)


def _copy_model(ensemble: Ensemble, surrogate_index: int, device: torch.device) -> nn.Module:
    """Return a frozen copy of a surrogate's original layers, which counts its passes."""
    surrogate, stats = ensemble.surrogates[surrogate_index], ensemble.stats
    try:
        model = copy.deepcopy(surrogate.original).to(device)
    except (TypeError, RuntimeError, copy.Error) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(
            f"Method {ensemble.settings.method_name} needs a copy of the surrogate "
            f"{surrogate.name}, but copy.deepcopy failed: {error}"
        ) from error
    for parameter in model.parameters():
        parameter.requires_grad_(False)
    add_batch_norm_workaround(model, surrogate.policy)

    def count_pass(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if not inputs:
            return None
        images = inputs[0].view_as(inputs[0])  # a new autograd node, for this pass's hook alone
        stats.record_pass(surrogate_index, images)
        return images, *inputs[1:]

    # On the network, since a function may bypass the preprocessing. TorchScript takes no hooks.
    counted = model if isinstance(model.net, torch.jit.ScriptModule) else model.net
    counted.register_forward_pre_hook(count_pass)
    return set_evaluation_mode(model)
