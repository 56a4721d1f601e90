"""vea-plus, this project's method, which needs no tuning. docs/methods.md has its ablation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from vea_dist.attacks.method import Augmentations, Method
from vea_dist.attacks.methods.recipes import (
    GRADIENT_SCALES,
    TARGETED_GRADIENT_SCALES,
    Recipe,
    select_recipe,
)
from vea_dist.attacks.transforms import (
    apply_random_zoom,
    blur_gradient,
    flip_randomly,
    scale_chroma,
)
from vea_dist.options.methods import VeaPlusOptions


class VeaPlus(Method):
    """A step after each pass, which takes the surrogates in turn, with a changed backward pass.

    Attributes:
        recipe_changes: Overrides fields of each surrogate's `Recipe`, for an ablation.
    """

    version = 2
    allows_int8 = True
    options_class = VeaPlusOptions
    options: VeaPlusOptions
    recipe_changes: ClassVar[Mapping[str, Any]] = {}

    def __init__(self) -> None:
        self._first_logits: Tensor | None = None
        self._is_flip_invariant: dict[int, Tensor] = {}

    @classmethod
    def get_default_augmentations(cls, options: VeaPlusOptions, targeted: bool) -> Augmentations:
        return {"damping": TARGETED_GRADIENT_SCALES if targeted else GRADIENT_SCALES}

    @property
    def steps(self) -> int:
        return self.options.resolved_passes * len(self.ensemble.surrogates)

    @property
    def step_size(self) -> float:
        return self.constraint.epsilon * max(self._recipe.step_fraction, 1 / self.steps)

    @property
    def momentum(self) -> float:
        return 1.0  # on every base: without it, the last large steps would decide the result

    @property
    def direction_weight(self) -> float:
        return 1 if self._is_cropped else self._recipe.uncropped_weight

    @property
    def _surrogate_index(self) -> int:
        """The surrogate of the current step."""
        return self.ensemble.step % len(self.ensemble.surrogates)

    @property
    def _recipe(self) -> Recipe:
        is_vit = "attention" in self.ensemble.surrogates[self._surrogate_index].modified_layers
        return replace(select_recipe(is_vit, self.settings.targeted), **self.recipe_changes)

    @property
    def _is_cropped(self) -> bool:
        pass_index = self.ensemble.step // len(self.ensemble.surrogates)
        return (pass_index + self._surrogate_index + 1) % self._recipe.uncropped_interval > 0

    def compute_direction(self, images: Tensor) -> Tensor:
        """Return the filtered gradient of one surrogate."""
        ensemble, recipe = self.ensemble, self._recipe
        inputs = self.clean.lerp(images, recipe.perturbation_scale)
        if self._is_cropped:
            inputs = self._crop_randomly(inputs, recipe)
        (augmentation,) = ensemble.surrogates[self._surrogate_index].augmentations
        logits = ensemble.compute_logits(self._surrogate_index, inputs, augmentation)
        if self._first_logits is None:
            self._first_logits = logits.detach()
        if recipe.clean_logit_weight:
            logits = logits + recipe.clean_logit_weight * self._first_logits
        gradient = ensemble.backpropagate_loss(logits / recipe.temperature, images).values
        return blur_gradient(scale_chroma(gradient, recipe.chroma), recipe.blur)

    def _crop_randomly(self, images: Tensor, recipe: Recipe) -> Tensor:
        rngs = self.ensemble.create_image_rngs(self._surrogate_index, "zoom")
        crops = apply_random_zoom(images, rngs, recipe.zoom_in, recipe.zoom_out, recipe.shift)
        if not recipe.flip:
            return crops
        return flip_randomly(crops, rngs, self._find_flip_invariant_images(self._surrogate_index))

    def _find_flip_invariant_images(self, index: int) -> Tensor:
        """Return where mirroring keeps the predicted class, (B,). It does not for most digits."""
        if index not in self._is_flip_invariant:
            surrogate, classes = self.ensemble.surrogates[index], []
            for images in (self.clean, self.clean.flip(3)):
                self.ensemble.stats.record_pass(index, images)
                classes.append(surrogate(images, self.ensemble.keys).argmax(1))
            self._is_flip_invariant[index] = classes[0] == classes[1]
        return self._is_flip_invariant[index]
