"""`Surrogate.verify` takes the class count from the logits, and requires a gradient."""

import pytest
import torch
from support.models import build_cnn, build_surrogate

from vea_dist import InputError, load_model
from vea_dist.models.classifier import Classifier


def test_the_class_count_excludes_the_class_offset():
    model = Classifier(build_cnn(8), name="cnn", class_offset=1)
    assert build_surrogate(model).verify(32, 32) == 7


def replace_head(net):
    net.fc = torch.nn.Linear(net.num_features, 3)


def add_head_hook(net):
    net.fc.register_forward_hook(lambda module, inputs, logits: logits[:, :3])


def patch_forward(net):
    net.forward_head = lambda features: features.mean((2, 3))[:, :3]


def append_layer(net):
    net.fc = torch.nn.Sequential(net.fc, torch.nn.Linear(1000, 3))


@pytest.mark.parametrize("modify", [replace_head, add_head_hook, patch_forward, append_layer])
def test_the_class_count_of_a_modified_library_model_is_measured(modify):
    model = load_model("test_resnet", pretrained=False)
    modify(model.net)
    assert build_surrogate(model).verify(32, 32) == 3


def test_a_model_without_a_gradient_is_rejected():
    model = build_cnn()
    model.register_forward_hook(lambda module, inputs, logits: logits.detach())
    with pytest.raises(InputError, match="is not differentiable"):
        build_surrogate(model).verify(32, 32)
