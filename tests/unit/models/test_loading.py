"""Models in memory, given as `ModelSpec.instance`."""

import pytest
import torch
from support.data import create_batch
from support.models import build_cnn, build_vit

from vea_dist import InputError
from vea_dist.kernels.resample import resize
from vea_dist.models.classifier import Classifier
from vea_dist.models.inspection import count_flops, hash_weights, inspect_model
from vea_dist.models.loading import build_model, get_input_size, validate_model_name
from vea_dist.options.model import ModelSpec


def test_the_spec_sets_the_preprocessing_of_a_module():
    net, images = build_cnn(), create_batch()[0]
    model = build_model(
        "mine", ModelSpec(instance=net, size=16, mean=0.5, std=0.25, class_offset=1)
    )
    expected = net((resize(images, (16, 16), "bilinear") - 0.5) / 0.25)[:, 1:]
    assert model.net is net
    torch.testing.assert_close(model(images), expected)


def test_a_classifier_keeps_the_settings_that_the_spec_omits():
    original = Classifier(
        build_cnn(), name="original", size=(16, 16), mean=0.5, std=0.5, class_offset=1
    )
    model = build_model("mine", ModelSpec(instance=original, mean=0.25))
    assert (model.name, model.size, model.class_offset) == ("mine", (16, 16), 1)
    assert (model.mean.item(), model.std.item()) == (0.25, 0.5)
    assert (original.name, original.mean.item()) == ("original", 0.5)


def test_loading_and_inspection_do_not_modify_the_module():
    net = build_cnn().train()
    spec = ModelSpec(instance=net)
    model = build_model("mine", spec)
    checksum = hash_weights(model)  # includes the batch norm's running statistics
    assert inspect_model(model, spec, 32).class_count == 10
    assert count_flops(model, 32) > 0
    assert hash_weights(model) == checksum
    assert all(module.training for module in net.modules())
    assert all(weight.requires_grad for weight in net.parameters())


def test_the_input_size_comes_from_the_spec_or_the_classifier():
    assert get_input_size("mine", ModelSpec(instance=build_cnn())) is None
    assert get_input_size("mine", ModelSpec(instance=build_vit())) == 32
    assert get_input_size("mine", ModelSpec(instance=build_vit(), size=16)) == 16


def test_invalid_instances_are_rejected():
    with pytest.raises(InputError, match=r"must be a torch\.nn\.Module, not function"):
        validate_model_name("mine", ModelSpec(instance=build_cnn))
    with pytest.raises(InputError, match="in memory cannot have"):
        ModelSpec(instance=build_cnn(), checkpoint="weights.pt")
    with pytest.raises(InputError, match="Unknown option 'instance'"):
        ModelSpec.from_mapping({"instance": "net"})
