"""`vea_dist.Attack`, which validates its inputs and runs a method on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from vea_dist import rng
from vea_dist.attacks.constraints import CONSTRAINTS, IMAGE_DIMS, NormConstraint
from vea_dist.attacks.criterion import Criterion
from vea_dist.attacks.method import ProgressCallback
from vea_dist.attacks.registry import explain_unused_options, resolve_method
from vea_dist.attacks.stats import AttackStats
from vea_dist.attacks.validation import validate_images, validate_keys, validate_labels
from vea_dist.errors import InputError, format_suggestion, format_truncated_list
from vea_dist.models.classifier import get_common_class_count
from vea_dist.options.attack import (
    AttackKeywords,
    AttackSettings,
    Params,
    reject_unused_options,
    validate_params,
)
from vea_dist.runtime.batching import AdaptiveBatcher, estimate_batch_size
from vea_dist.runtime.policy import ExecutionPolicy
from vea_dist.surrogates.surrogate import Surrogate

Models = Sequence[nn.Module] | Mapping[str, nn.Module] | nn.Module
Labels = Tensor | Sequence[int]


@dataclass(frozen=True)
class AttackResult:
    """The outcome of `Attack.run` or `Attack.run_on_bytes`.

    Attributes:
        images: The adversarial images, shape (B, 3, H, W). A failed image is returned unchanged.
        failures: The cause of each failure, by the image's index.
        stats: The pass counts and losses.
    """

    images: Tensor
    failures: dict[int, str]
    stats: AttackStats

    def get_images_or_raise(self, keys: Sequence[str] | None = None) -> Tensor:
        """Return `images`, or raise an `InputError` that names the failed ones by their `keys`."""
        for cause in self.failures.values():
            indices = [index for index, other in sorted(self.failures.items()) if other == cause]
            names = format_truncated_list([keys[i] if keys else f"image {i}" for i in indices])
            raise InputError(f"The {cause} for {names}, so the attack has no result for it.")
        return self.images


class Attack:
    """A transfer attack on an ensemble of surrogate models.

    Args:
        models: One module, a list, or a mapping from names to modules. Each maps images in [0, 1],
            shape (B, 3, H, W), to logits, shape (B, classes). They are never modified.
        params: Tuned parameters for `vea`: surrogate name -> augmentation -> parameter -> value.
        precision: "auto", "int8", "bf16", 32 or 64.
        batch_size: The number of images attacked at once. By default, estimated from free memory.
        device: By default, the first accelerator that holds one of `models`, or the CPU.
        compile: Whether to apply `torch.compile` to the surrogates.
        process_count: The number of processes that share the host's memory.
        **settings: The fields of `AttackSettings`, such as `method`, `epsilon` and `steps`.

    Raises:
        InputError: If a setting is unknown, invalid, or has no effect on the method.
    """

    def __init__(
        self,
        models: Models,
        *,
        params: Params | None = None,
        precision: str | int = "auto",
        batch_size: int | None = None,
        device: torch.device | str | None = None,
        compile: bool = False,
        process_count: int = 1,
        **settings: Unpack[AttackKeywords],
    ) -> None:
        known = AttackSettings.get_names()
        for name in settings.keys() - known:
            raise InputError(f"Attack has no setting {name!r}.{format_suggestion(name, known)}")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}.")
        self.settings = AttackSettings(**settings)  # type: ignore[arg-type]  # it converts them
        reject_unused_options([self.settings], params is not None, explain_unused_options)
        self._runner = resolve_method(self.settings)
        named_models = _assign_model_names(models, params)
        augmentations = self._runner.get_default_augmentations()
        self.params: Params = {name: augmentations for name, _ in named_models}
        if params is not None:
            validate_params(params, list(self.params), self.settings)
            self.params = {name: params[name] for name in self.params}
        device = torch.device(device or _find_device([model for _, model in named_models]))
        self.policy = ExecutionPolicy.from_device(
            device, precision, compile, self.settings.resolved_steps, self._runner.allows_int8
        )
        self.surrogates = [
            Surrogate(model, name, self.policy, tuple(augmentations))
            for name, model in named_models
        ]
        self.is_precision_automatic = precision == "auto"
        is_grey = all(surrogate.original.channels == 1 for surrogate in self.surrogates)
        self.constraint = CONSTRAINTS[self.settings.norm](self.settings.resolved_epsilon, is_grey)
        self._process_count = process_count
        self._batcher = AdaptiveBatcher(batch_size) if batch_size else None

    def __call__(self, images: Tensor, labels: Labels, keys: Sequence[str] | None = None) -> Tensor:
        """Return adversarial images, with the shape and the device of `images`.

        Args:
            images: Floats in [0, 1], shape (B, 3, H, W).
            labels: The true classes or, for a targeted attack, the target classes, shape (B,).
            keys: One identifier for each image, which seeds its random sampling. By default, a
                hash of its pixels.

        Raises:
            InputError: If an argument is invalid, or an image's gradient is zero or not finite.
        """
        return self.run(images, labels, keys).get_images_or_raise(keys)

    def on_bytes(self, pixels: Tensor, labels: Labels, keys: Sequence[str]) -> Tensor:
        """Like calling the attack, but from uint8 images to uint8 images within the budget."""
        return self.run_on_bytes(pixels, labels, keys).get_images_or_raise(keys)

    def run(
        self,
        images: Tensor,
        labels: Labels,
        keys: Sequence[str] | None = None,
        *,
        on_progress: ProgressCallback | None = None,
    ) -> AttackResult:
        """Like calling the attack, but return failures and statistics instead of raising.

        Args:
            images: Floats in [0, 1], shape (B, 3, H, W).
            labels: The true classes or, for a targeted attack, the target classes, shape (B,).
            keys: One identifier for each image. By default, a hash of its pixels.
            on_progress: Called after each step with a fractional image count. They sum to B.
        """
        return self._run(images, labels, keys, self.constraint, on_progress)

    def _run(
        self,
        images: Tensor,
        labels: Labels,
        keys: Sequence[str] | None,
        constraint: NormConstraint,
        on_progress: ProgressCallback | None,
    ) -> AttackResult:
        clean = self._prepare_images(images)
        with self.policy.deterministic_context():
            if len(clean) == 0:
                return AttackResult(clean.to(images.device), {}, AttackStats())
            class_count = self.get_class_count(clean.shape[2], clean.shape[3], clean.shape[1])
            classes = validate_labels(labels, len(clean), class_count).to(clean.device)
            keys = rng.hash_images(clean) if keys is None else validate_keys(keys, len(clean))
            if self.constraint.epsilon == 0:
                return AttackResult(clean.to(images.device), {}, AttackStats())
            criterion, batcher = Criterion(classes, self.settings.targeted), self.get_batcher(clean)
            adversarial, stats = self._runner.run(
                self.surrogates,
                self.params,
                clean,
                criterion,
                constraint,
                keys,
                batcher,
                on_progress,
            )
            failures = self._list_failures(adversarial == clean, "gradient is zero")
            failures |= self._list_failures(adversarial.isnan(), "gradient is not finite")
            adversarial = adversarial.where(adversarial.isfinite(), clean)
            return AttackResult(adversarial.to(images.device), failures, stats)

    def run_on_bytes(
        self,
        pixels: Tensor,
        labels: Labels,
        keys: Sequence[str],
        *,
        on_progress: ProgressCallback | None = None,
    ) -> AttackResult:
        """Like `run`, but from uint8 images to uint8 images within the budget."""
        if not isinstance(pixels, Tensor) or pixels.dtype != torch.uint8:
            actual = pixels.dtype if isinstance(pixels, Tensor) else type(pixels).__name__
            raise InputError(f"pixels must be a uint8 tensor with values 0 to 255, not {actual}.")
        constraint = replace(self.constraint, is_quantized=True)
        result = self._run(pixels / 255, labels, keys, constraint, on_progress)
        quantized = self.constraint.quantize_to_uint8(result.images, pixels)
        failures = self._list_failures(quantized == pixels, "change rounds to nothing")
        return replace(result, images=quantized, failures=failures | result.failures)

    def compute_logits(
        self, images: Tensor, surrogate_indices: Sequence[int] | None = None
    ) -> Tensor:
        """Return the logits without augmentation or gradient, shape (K, B, classes).

        Args:
            images: Floats in [0, 1], shape (B, 3, H, W).
            surrogate_indices: The K surrogates to run. By default, all.
        """

        @torch.no_grad()
        def forward(index: int, rows: slice) -> Tensor:
            surrogate = self.surrogates[index]
            return surrogate.forward_augmented(images[rows], None, {}, self.settings.seed)

        images = self._prepare_images(images)
        with self.policy.deterministic_context():
            batcher = self.get_batcher(images)
            indices = surrogate_indices or range(len(self.surrogates))
            return torch.stack([batcher.map(partial(forward, i), len(images)) for i in indices])

    def predict(self, images: Tensor) -> Tensor:
        """Return the class with the highest mean probability over the surrogates, shape (B,)."""
        return predict_by_mean_probability(self.compute_logits(images))

    def get_class_count(self, height: int, width: int, channel_count: int = 3) -> int:
        """Return the surrogates' class count. Raise `InputError` if the counts differ."""
        counts = {s.name: s.verify(height, width, channel_count) for s in self.surrogates}
        if not all(surrogate.policy.deterministic for surrogate in self.surrogates):
            self.policy = replace(self.policy, deterministic=False)
        has_int8_layers = any(surrogate.has_int8_layers for surrogate in self.surrogates)
        if self.is_precision_automatic and self.policy.precision == "int8" and not has_int8_layers:
            self.policy = replace(self.policy, precision="32")
        return get_common_class_count(counts)

    def describe_method(self) -> dict[str, Any]:
        """Return the method's name, version, and hashes of its arguments and its source file."""
        return dict(self._runner.description)

    def get_batcher(self, images: Tensor) -> AdaptiveBatcher:
        """Return the batcher, whose size is estimated on the first use with several `images`."""
        if self._batcher is None and len(images) > 1:
            size = estimate_batch_size(self.surrogates, images[:1], self._process_count)
            self._batcher = AdaptiveBatcher(size)
        return self._batcher or AdaptiveBatcher(1)

    def _prepare_images(self, images: Tensor) -> Tensor:
        """Return a validated copy on the device. Verify the surrogates, which may set `policy`."""
        with self.policy.deterministic_context():
            images = validate_images(images).to(self.policy.device, self.policy.dtype)
        if len(images):
            self.get_class_count(images.shape[2], images.shape[3], images.shape[1])
        return images

    def _list_failures(self, pixel_mask: Tensor, cause: str) -> dict[int, str]:
        if self._runner.allows_unchanged_images or self.constraint.epsilon == 0:
            return {}
        return dict.fromkeys(pixel_mask.all(IMAGE_DIMS).nonzero().flatten().tolist(), cause)


def predict_by_mean_probability(logits: Tensor | Sequence[Tensor]) -> Tensor:
    """Return the class with the highest mean probability, (B,), from logits (K, B, classes)."""
    return torch.stack(list(logits)).softmax(2).nan_to_num().sum(0).argmax(1)


def _assign_model_names(models: Models, params: Params | None) -> list[tuple[str, nn.Module]]:
    if isinstance(models, Mapping):
        named_models = list(models.items())
    else:
        is_single = isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList)
        modules: list[Any] = [models] if is_single else list(models)  # type: ignore[arg-type]
        names = [f"surrogate {index}" for index in range(len(modules))]
        if params and len(params) == len(modules):  # unnamed models take `params` in order
            names = list(params)
        named_models = [
            (getattr(model, "name", name), model)
            for name, model in zip(names, modules, strict=True)
        ]
    if not named_models or not all(isinstance(model, nn.Module) for _, model in named_models):
        raise InputError("Attack needs one or more torch modules, such as load_model returns.")
    return named_models


def _find_device(models: list[nn.Module]) -> torch.device:
    """Return the first accelerator that holds one of `models`, or the CPU."""
    tensors = chain.from_iterable(model.parameters() for model in models)
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
