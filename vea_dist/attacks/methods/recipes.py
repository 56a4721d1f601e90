"""The constants of vea-plus, by kind of surrogate and goal. docs/methods.md has their origin."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The constants of a pass. The defaults are for an untargeted attack from a ViT.

    Attributes:
        step_fraction: The step size, as a fraction of epsilon.
        perturbation_scale: The gradient is taken at this fraction of the perturbation, since
            that moves the surrogate's logits further than a target's.
        zoom_in: The largest fraction by which a crop is smaller than the image.
        zoom_out: The largest fraction by which it is larger.
        shift: The largest offset of a crop of the image's size, as a fraction of half a side.
        flip: Whether half of the crops are mirrored.
        uncropped_interval: One in this many of a surrogate's passes has no crop. Crops transfer
            to CNNs, and uncropped passes to ViTs with the same patch grid.
        uncropped_weight: The weight of such a pass in the momentum.
        temperature: Divides the logits, so that the loss depends on more classes.
        clean_logit_weight: Adds the first pass's logits, so that a targeted attack keeps
            suppressing the image's own classes, which a target still predicts.
        chroma: The factor on the gradient's colour component, on which models agree less.
        blur: The standard deviation of the gradient's blur, as a fraction of the image's side.
    """

    step_fraction: float = 0.6
    perturbation_scale: float = 0.8
    zoom_in: float = 0.38
    zoom_out: float = 0.25
    shift: float = 0.04
    flip: bool = False
    uncropped_interval: int = 3
    uncropped_weight: float = 1.5
    temperature: float = 1.4
    clean_logit_weight: float = 0.0
    chroma: float = 0.55
    blur: float = 0.0


VIT_RECIPE = Recipe()
TARGETED_VIT_RECIPE = Recipe(
    step_fraction=0.8,
    perturbation_scale=1.0,
    zoom_in=0.3,
    zoom_out=0.05,
    uncropped_weight=1.0,
    clean_logit_weight=1.0,
    blur=0.003,
)
CNN_RECIPE = Recipe(
    step_fraction=1 / 3,
    perturbation_scale=0.65,
    zoom_out=0.8,
    flip=True,
    uncropped_weight=1.0,
    temperature=1.0,
    blur=0.003,
)
TARGETED_CNN_RECIPE = replace(
    CNN_RECIPE, perturbation_scale=1.0, zoom_out=0.5, temperature=1.4, clean_logit_weight=1.0
)

# The parameters of `GradientScaling`.
GRADIENT_SCALES = {"scores": 0.47, "mlp": 0.8, "residual": 0.6, "relu": 0.3}
TARGETED_GRADIENT_SCALES = GRADIENT_SCALES | {"mlp": 0.96, "mlp_decay": 0.48}


def select_recipe(is_vit: bool, targeted: bool) -> Recipe:
    if targeted:
        return TARGETED_VIT_RECIPE if is_vit else TARGETED_CNN_RECIPE
    return VIT_RECIPE if is_vit else CNN_RECIPE
