"""`vea-plus` against a plain implementation, with the same random samples."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support.data import create_batch
from support.models import build_cnn, build_vit
from torch import nn

from vea_dist import Attack, rng

EPSILON, PASSES, SIDE = 16 / 255, 4, 224
# By (is a ViT, targeted), as docs/methods.md states them.
FIELDS = "step", "scale", "zoom_in", "zoom_out", "weight", "temperature", "blur"
RECIPES = {
    (True, False): (0.6, 0.8, 0.38, 0.25, 1.5, 1.4, 0),
    (True, True): (0.8, 1, 0.3, 0.05, 1, 1.4, 0.003),
    (False, False): (1 / 3, 0.65, 0.38, 0.8, 1, 1, 0.003),
    (False, True): (1 / 3, 1, 0.38, 0.5, 1, 1.4, 0.003),
}


def register_gradient_scaling_hooks(model, mlp_factors):
    def create_scaling_hook(factor):
        return lambda layer, inputs, output: output.detach().lerp(output, factor)

    def detach_std(layer, inputs, output):
        variance, mean = torch.var_mean(inputs[0], -1, correction=0, keepdim=True)
        normalized = (inputs[0] - mean) / (variance.detach() + layer.eps).sqrt()
        return normalized * layer.weight + layer.bias

    for block, mlp_factor in zip(model.net.blocks, mlp_factors, strict=True):
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(create_scaling_hook(0.47))
        block.mlp.register_forward_hook(create_scaling_hook(mlp_factor))
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm):
            layer.register_forward_hook(detach_std)


def crop_randomly(image, generator, recipe, may_flip):
    scale = 1 + generator.uniform(0, recipe.zoom_out) - generator.uniform(0, recipe.zoom_in)
    offset_y, offset_x = (generator.uniform(-1, 1) * (abs(scale - 1) + 0.04) for _ in range(2))
    matrix = image.new_tensor([[[scale, 0, offset_x], [0, scale, offset_y]]])
    grid = F.affine_grid(matrix, image.shape, False)
    crop = F.grid_sample(image, grid, padding_mode="reflection", align_corners=False)
    return crop.flip(3) if may_flip and generator.random() < 0.5 else crop


def blur_gradient(gradient, std):
    line = (-(torch.arange(-4, 5).double() ** 2) / (2 * std**2)).exp()
    kernel = torch.outer(line, line).expand(3, 1, 9, 9)
    blurred, weights = (
        F.conv2d(x, kernel, padding=4, groups=3) for x in (gradient, torch.ones_like(gradient))
    )
    return blurred / weights


def run_plain_vea_plus(models, clean, labels, targeted):
    image, velocity, first_logits = clean, 0, None
    for step, (pass_index, index) in enumerate(product(range(PASSES), range(len(models)))):
        model, is_vit = models[index], not isinstance(models[index], nn.Sequential)
        recipe = SimpleNamespace(**dict(zip(FIELDS, RECIPES[is_vit, targeted], strict=True)))
        image = image.detach().requires_grad_()
        inputs, weight = clean + recipe.scale * (image - clean), recipe.weight
        if (pass_index + index) % 3 != 2:
            generator = rng.create_python_rng(0, step, index, "zoom", 1, "key")
            may_flip = not is_vit and model(clean).argmax() == model(clean.flip(3)).argmax()
            inputs, weight = crop_randomly(inputs, generator, recipe, may_flip), 1
        logits = model(inputs)
        first_logits = logits.detach() if first_logits is None else first_logits
        loss = F.cross_entropy((logits + targeted * first_logits) / recipe.temperature, labels)
        (gradient,) = torch.autograd.grad(-loss if targeted else loss, image)
        gradient = 0.55 * gradient + 0.45 * gradient.mean(1, keepdim=True)
        gradient = blur_gradient(gradient, recipe.blur * SIDE) if recipe.blur else gradient
        velocity += weight * gradient / gradient.abs().mean()
        perturbation = image + recipe.step * EPSILON * velocity.sign() - clean
        image = (clean + perturbation.clamp(-EPSILON, EPSILON)).clamp(0, 1)
    return image


@pytest.mark.parametrize("targeted", [False, True])
def test_a_mixed_ensemble_matches_the_plain_implementation(targeted):
    models = [model.double() for model in (build_vit(0), build_cnn(), build_vit(1))]
    clean, labels = create_batch(1, dtype=torch.float64)
    clean = F.interpolate(clean, SIDE, mode="bilinear")  # large enough for the blur to matter
    attack = Attack(models, method="vea-plus", passes=PASSES, targeted=targeted, precision=64)
    actual = attack(clean, labels, ["key"])
    for model in models[::2]:
        register_gradient_scaling_hooks(model, (0.96, 0.48) if targeted else (0.8, 0.8))
    expected = run_plain_vea_plus(models, clean, labels, targeted)
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=0)
