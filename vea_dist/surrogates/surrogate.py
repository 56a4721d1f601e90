"""A surrogate model and its variants. The caller's model is never modified."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from vea_dist import rng
from vea_dist.errors import InputError
from vea_dist.models.classifier import Classifier, evaluation_mode, wrap_model
from vea_dist.models.library_layers import uses_only_library_layers
from vea_dist.models.probing import ProbeResult, create_probe_images, probe_model
from vea_dist.runtime.policy import ExecutionPolicy
from vea_dist.surrogates.architectures import inject_augmentation
from vea_dist.surrogates.augmentations import AUGMENTATIONS
from vea_dist.surrogates.batch_norm_folding import fold_batch_norms, has_foldable_batch_norms
from vea_dist.surrogates.block_translation import find_translatable_blocks, translate_blocks
from vea_dist.surrogates.converters import add_batch_norm_workaround, convert_layers, is_int8_layer
from vea_dist.surrogates.sampling import PassSampler
from vea_dist.surrogates.shared_prefix import SharedPrefix
from vea_dist.surrogates.verification import check_differentiable, matches_probe
from vea_dist.surrogates.vit_layers import prune_last_block_tokens
from vea_dist.surrogates.weight_sharing import SharedWeightCopier, compute_weight_checksum

logger = logging.getLogger(__name__)


class Surrogate:
    """A surrogate model and one variant per augmentation. All variants share the frozen weights.

    Args:
        model: Maps images in [0, 1], shape (B, 3, H, W), to logits.
        name: The model's name, for messages.
        policy: The device, precision and kernels of the variants.
        strategies: The keys of `AUGMENTATIONS` to build a variant for.

    Attributes:
        variants: The copies by strategy. The key None has the unaugmented model.
        modified_layers: The kinds of layer that the augmentations change.
        prefix: Shares the layers before the first augmentation among the variants.
        class_count: None until `verify` has checked the current variants.
    """

    class_count: int | None
    _weight_checksum: bytes

    def __init__(
        self, model: nn.Module, name: str, policy: ExecutionPolicy, strategies: tuple[str, ...] = ()
    ) -> None:
        self.name, self.policy = name, policy
        self.original = wrap_model(model, name)
        self.has_only_library_layers = uses_only_library_layers(self.original)
        self.augmentations = {strategy: AUGMENTATIONS[strategy]() for strategy in strategies}
        self.is_randomized = False  # set by `verify`
        self.prefix = SharedPrefix()
        self._build_variants()

    @property
    def has_int8_layers(self) -> bool:
        return any(map(is_int8_layer, self.variants[None].modules()))

    def __call__(self, images: Tensor, image_keys: Sequence[str] = ()) -> Tensor:
        """Return the unaugmented logits. See `forward_augmented`."""
        return self.forward_augmented(images, None, {}, image_keys=image_keys)

    def forward_augmented(
        self,
        images: Tensor,
        strategy: str | None,
        values: Mapping[str, float],
        *key: rng.Key,
        image_keys: Sequence[str] = (),
    ) -> Tensor:
        """Run one variant with keyed random samples.

        Args:
            images: Images in [0, 1], shape (B, 3, H, W).
            strategy: The augmentation's name, or None for the unaugmented model.
            values: The augmentation's parameters.
            *key: Determines the augmentation's samples.
            image_keys: Seed a randomised model for each image. The default is the images' hashes.

        Returns:
            The logits, shape (B, classes).
        """

        def compute_logits(batch: Tensor) -> Tensor:
            if strategy is None:
                return self._run_variant(batch)
            sampler = PassSampler(values, batch.device, *key)
            return self.forward_with_samplers(batch, strategy, sampler)

        if not self.is_randomized:
            return compute_logits(images)
        logits = []
        image_keys = image_keys or rng.hash_images(images)
        for image, image_key in zip(images.split(1), image_keys, strict=True):
            with rng.seed_global_generators(images.device, *key, image_key):
                logits.append(compute_logits(image))
        return torch.cat(logits)

    def forward_with_samplers(
        self, images: Tensor, strategy: str, *samplers: PassSampler
    ) -> Tensor:
        """Return the logits under `strategy`. `images` stacks one batch for each of `samplers`."""
        with self.augmentations[strategy].use_samplers(*samplers):
            return self._run_variant(images, strategy)

    def verify(self, height: int, width: int, channel_count: int = 3) -> int:
        """Check the copies against the original, which runs unmodified if they differ.

        The copies are built again if the original's weights have changed since the last call.

        Returns:
            The number of classes.

        Raises:
            InputError: If the model fails on an image of this size, or is not differentiable.
        """
        has_copies = self.variants[None] is not self.original
        if has_copies and self._weight_checksum != compute_weight_checksum(self.original):
            self._build_variants()
        if self.class_count is not None:
            return self.class_count
        with self.policy.deterministic_context():
            image = create_probe_images(height, width)[:1, :channel_count]
            probe = probe_model(self.original, image)
            # A model with a generator of its own differs between two seeded passes.
            self.is_randomized = probe.is_randomized or not (
                self.has_only_library_layers
                or probe.has_same_logits(probe_model(self.original, image))
            )
            image = image.to(self.policy.device, self.policy.dtype)
            if self.has_int8_layers and not self._matches_probe(image, probe, in_int8=True):
                logger.info("%s is inaccurate in int8, so it runs in float32.", self.name)
                self.policy = replace(self.policy, precision="32")
                self._build_variants()
            if not self._is_rewrite_exact(image, probe):
                logger.warning(
                    "A rewritten copy of %s differs from it, so it runs unmodified.", self.name
                )
                self.policy = replace(self.policy, precision="32", compile=False, rewrite=False)
                self._build_variants()
                if self.augmentations and not self._matches_probe(image, probe):
                    self._drop_copies("a copy returns different logits")
            self._check_backward(image)
        self.class_count = probe.logits.shape[1]
        return self.class_count

    def _check_backward(self, image: Tensor) -> None:
        """Check the backward pass, and give up deterministic mode if torch rejects it there."""
        try:
            check_differentiable(self, image, self.name)
        except InputError as error:
            if "use_deterministic_algorithms" not in str(error.__cause__):
                raise
            self.policy = replace(self.policy, deterministic=False)
            with self.policy.deterministic_context():
                check_differentiable(self, image, self.name)
            logger.warning(
                "%s has no deterministic backward pass on this device, so the attack is not "
                "repeatable.",
                self.name,
            )

    def _is_rewrite_exact(self, image: Tensor, probe: ProbeResult) -> bool:
        if self.variants[None] is self.original or not self._matches_probe(image, probe):
            return False
        if self.policy.precision != "bf16" or self.has_only_library_layers:
            return True
        # Rounding in bf16 could hide a small difference.
        float32_policy = replace(self.policy, precision="32", compile=False)
        return Surrogate(self.original, self.name, float32_policy)._is_rewrite_exact(image, probe)

    def _matches_probe(self, image: Tensor, probe: ProbeResult, in_int8: bool = False) -> bool:
        for variant in self.variants.values():
            variant.output_type = self.original.output_type  # detected by the probe
        has_half_weights = any(
            weight.dtype in (torch.float16, torch.bfloat16) for weight in self.original.parameters()
        )
        is_low_precision = in_int8 or self.policy.precision == "bf16" or has_half_weights
        # A pass without a gradient is not quantised, so it shows a small error in the rewriting.
        with torch.set_grad_enabled(in_int8 or self.policy.precision != "int8"):
            return matches_probe(self._run_variant, image, probe, is_low_precision)

    def _run_variant(self, images: Tensor, strategy: str | None = None) -> Tensor:
        variant = self.variants[strategy]
        if variant is self.original:
            with evaluation_mode(variant):
                return variant(images.float()).to(images.dtype)
        with self.policy.autocast():
            return variant(images.to(self.policy.dtype)).to(images.dtype)

    def _build_variants(self) -> None:
        self.variants: dict[str | None, Classifier] = {None: self.original}
        self.modified_layers: set[str] = set()
        self.class_count = None
        self._weight_checksum = compute_weight_checksum(self.original)
        if not self.policy.rewrite and not self.augmentations:
            return
        try:
            with self.policy.deterministic_context():
                copier = self._create_copier()
                for strategy in (None, *self.augmentations):
                    self.variants[strategy] = self._build_variant(copier, strategy)
        except InputError:
            raise
        except Exception as error:  # copying runs the user's code, which can raise any exception
            self._drop_copies(f"{type(error).__name__}: {error}")

    def _create_copier(self) -> SharedWeightCopier:
        copier = SharedWeightCopier(self.original, self.policy)
        is_foldable = self.policy.rewrite and has_foldable_batch_norms(self.original)
        if not (is_foldable or find_translatable_blocks(self.original)):
            return copier
        rewritten = copier.create_copy()  # rewritten once, so that variants share its weights
        translate_blocks(rewritten)
        if is_foldable:
            fold_batch_norms(rewritten)
        return SharedWeightCopier(rewritten, self.policy)

    def _build_variant(self, copier: SharedWeightCopier, strategy: str | None) -> Classifier:
        variant = copier.create_copy()
        variant.input_dtype = None  # the copy's weights have the policy's types
        convert_layers(variant, self.policy)
        if not (strategy and self.augmentations[strategy].mixes_tokens):
            prune_last_block_tokens(variant.net)
        if strategy:
            augmentation = self.augmentations[strategy]
            self.modified_layers |= inject_augmentation(variant, augmentation, strategy, self.name)
            if self.policy.rewrite:
                self.prefix.wrap_layers(variant)
        add_batch_norm_workaround(variant, self.policy)  # last: its hooks prevent injection
        if self.policy.compile:
            variant.compile(dynamic=False)  # Inductor fails on Visformer with symbolic sizes
        return variant

    def _drop_copies(self, cause: str) -> None:
        """Run the original in place of every variant, unless an augmentation is required."""
        if not all(augmentation.is_optional for augmentation in self.augmentations.values()):
            raise InputError(
                f"The strategies {', '.join(self.augmentations)} need a copy of the surrogate "
                f"{self.name}, but {cause}. Use vea-plus or a baseline, which run it unmodified."
            )
        self.variants = dict.fromkeys((None, *self.augmentations), self.original)
        self.modified_layers = set()
