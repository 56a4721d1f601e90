"""The step loop that all methods share. A method supplies the direction of each step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from vea_dist.attacks.constraints import (
    IMAGE_DIMS,
    NormConstraint,
    normalize_by_mean_abs,
)
from vea_dist.attacks.criterion import Criterion
from vea_dist.attacks.ensemble import Ensemble
from vea_dist.attacks.transforms import smooth_gradient
from vea_dist.attacks.validation import validate_method_output
from vea_dist.errors import InputError
from vea_dist.options.attack import AttackSettings
from vea_dist.options.methods import MethodOptions

ProgressCallback = Callable[[float], None]  # takes a fractional number of completed images
Augmentations = dict[str, dict[str, float]]  # augmentation -> parameter -> value


class Method(ABC):
    """An iterative attack on one batch. A subclass defines `compute_direction`.

    The step loop applies the base attack (momentum, input diversity, gradient smoothing), the
    step size and the projection. Each batch gets a new instance.

    Each key of `method_arguments` is passed to the subclass's `__init__` if that names it, or
    else overrides the class attribute, or the field of `options_class`, with that name.
    `__init__` gets no other arguments, and the attributes below are set before it runs.

    Example:
        >>> class OneSurrogate(Method):
        ...     index = 0  # method_arguments={"index": 1} overrides it
        ...
        ...     def compute_direction(self, images):
        ...         return self.ensemble.compute_gradient(self.index, images)

    Attributes:
        version: Increase it when the results change, so that stored runs do not resume.
        allows_int8: Whether `precision="auto"` may select int8. Its gradient is noisy, so the
            built-in methods set this only where it does not lower the success rate.
        options_class: The method's validated options.
        options: An instance of `options_class`.
        ensemble: The surrogates' logits and gradients.
        clean: The clean images, shape (B, 3, H, W).
        settings: The attack's settings.
        criterion: The loss, with the batch's labels.
        constraint: The norm constraint.
    """

    version: ClassVar[int] = 1
    allows_int8: ClassVar[bool] = False
    options_class: ClassVar[type[MethodOptions]] = MethodOptions

    options: MethodOptions
    ensemble: Ensemble
    clean: Tensor
    settings: AttackSettings
    criterion: Criterion
    constraint: NormConstraint
    _is_finite: Tensor

    @classmethod
    def create(
        cls, ensemble: Ensemble, clean: Tensor, options: MethodOptions, arguments: Mapping[str, Any]
    ) -> Self:
        """Return an instance for the batch `clean`, initialised with `__init__(**arguments)`."""
        method, settings = cls.__new__(cls), ensemble.settings
        method.ensemble, method.clean, method.options = ensemble, clean, options
        method.settings, method.criterion = settings, ensemble.criterion
        method.constraint = ensemble.constraint
        method._is_finite = clean.new_ones(len(clean), dtype=torch.bool)
        try:
            cls.__init__(method, **arguments)
        except TypeError as error:
            raise InputError(
                f"Method {settings.method_name} cannot be initialised with method_arguments "
                f"{sorted(arguments)}: {error}"
            ) from error
        return method

    @abstractmethod
    def compute_direction(self, images: Tensor) -> Tensor:
        """Return the direction of the next step, shape (B, 3, H, W). Its norm is ignored.

        Args:
            images: The current adversarial images, a leaf tensor that requires a gradient.
        """

    @classmethod
    def get_default_augmentations(cls, options: Any, targeted: bool) -> Augmentations:
        """Return the augmentations that each surrogate needs, with their default parameters."""
        return {}

    @property
    def steps(self) -> int:
        return self.settings.resolved_steps

    @property
    def step_size(self) -> float:
        return self.constraint.epsilon / self.steps

    @property
    def momentum(self) -> float:
        return float(self.settings.has_base("mi"))

    @property
    def direction_weight(self) -> float:
        """The weight of the current step's normalised direction in the momentum."""
        return 1.0

    @property
    def is_finished(self) -> bool:
        """Whether to skip the remaining steps."""
        return False

    def create_start(self) -> Tensor:
        """Return the images before the first step, shape (B, 3, H, W)."""
        return self.clean

    def run(self, on_progress: ProgressCallback) -> Tensor:
        """Return the adversarial images, NaN for each whose gradient was not finite."""
        source = f"compute_direction of method {self.settings.method_name}"
        images, velocity = self.create_start(), torch.zeros_like(self.clean)
        for step in range(self.steps):
            if self.is_finished:
                on_progress(len(images) * (1 - step / self.steps))
                break
            self.ensemble.start_step(step)
            # A copy, so that an in-place operation in a subclass cannot change `clean`.
            direction = self.compute_direction(images.detach().clone().requires_grad_())
            direction = validate_method_output(direction, images, source)
            images, velocity = self.apply_momentum_step(images, velocity, direction, self.momentum)
            on_progress(len(images) / self.steps)
        is_invalid = self.ensemble.has_finite_gradients & ~self._is_finite
        if not self.settings.is_builtin_method and is_invalid.any():
            raise InputError(f"{source} returned NaN or infinite values.")
        return images.where(self._is_finite[:, None, None, None], torch.nan)

    def apply_momentum_step(
        self, images: Tensor, velocity: Tensor, direction: Tensor, momentum: float
    ) -> tuple[Tensor, Tensor]:
        """Return the images and the velocity after one MI-FGSM update, each (B, 3, H, W)."""
        if self.settings.has_base("ti"):
            direction = smooth_gradient(direction)
        # Read only after the last step, to avoid a device synchronisation in each step.
        self._is_finite &= direction.sum(IMAGE_DIMS).isfinite()
        velocity = momentum * velocity + self.direction_weight * normalize_by_mean_abs(direction)
        return self.apply_step(images, velocity), velocity

    def apply_step(self, images: Tensor, direction: Tensor) -> Tensor:
        """Return `images` moved by `step_size` along `direction` and projected onto the budget."""
        direction = self.constraint.tie_channels(direction)
        moved = images.detach() + self.step_size * self.constraint.normalize_step(direction)
        return self.constraint.project(moved, self.clean)
