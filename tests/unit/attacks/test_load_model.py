"""`load_model`, which provides the surrogates of `Attack`."""

import pytest
import torch
from support.data import create_batch

from vea_dist import InputError, load_model


def test_load_model_includes_the_preprocessing():
    model, images = load_model("inception_v3.tf_in1k", pretrained=False), create_batch(1)[0]
    enlarged = torch.nn.functional.interpolate(images, 299, mode="bicubic", antialias=True)
    expected = model.net((enlarged.clamp(0, 1) - 0.5) / 0.5)
    assert (model(images) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18.a1_in1", "resnet18.a1_in1k"),
        ("restnet18", "resnet18"),
        ("torchvision:resnet5", "torchvision:resnet50"),
    ],
)
def test_a_misspelt_model_gets_a_suggestion(name, expected):
    with pytest.raises(InputError, match=f"Did you mean '{expected}'"):
        load_model(name)
