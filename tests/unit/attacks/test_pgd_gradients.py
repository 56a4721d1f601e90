"""`pgd` on models whose gradient is partly NaN, or random without a global generator."""

import torch
from support.digits import Wrapped, load_digit_images

from vea_dist import Attack


def test_a_nan_gradient_in_some_pixels_leaves_the_others_usable():
    images, labels = (tensor[:30] for tensor in load_digit_images())
    model = Wrapped(lambda images: images.sqrt() ** 2)  # the gradient at 0 is NaN
    adversarial = Attack(model, method="pgd", epsilon=0.2, steps=10)(images, labels)
    assert (model(adversarial).argmax(1) == labels).sum() <= 3


def test_the_gradient_is_averaged_for_a_model_with_its_own_generator():
    images, labels = (tensor[:2] for tensor in load_digit_images())
    generator = torch.Generator().manual_seed(0)
    model = Wrapped(lambda images: images + 0.1 * torch.randn(images.shape, generator=generator))
    result = Attack(model, method="pgd", steps=1, restarts=1).run(images, labels)
    assert result.stats.get_pass_counts(0)[1] == 8
