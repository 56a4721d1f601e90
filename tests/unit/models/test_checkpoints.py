"""Checkpoints as training scripts write them."""

import argparse
import io
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from lightning.fabric.utilities.data import AttributeDict
from torch import nn

from vea_dist import InputError
from vea_dist.models.loading import build_model, validate_model_name
from vea_dist.options.model import ModelSpec

IMAGES = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Network(nn.Module):
    def __init__(self, seed=0, depth=1, width=4, class_count=5, auxiliary=None):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Sequential(nn.Conv2d(3, width, 1), nn.BatchNorm2d(width))
        self.blocks = nn.Sequential(*(nn.Conv2d(width, width, 1) for _ in range(depth)))
        self.head = nn.Linear(width, class_count)
        self.auxiliary = auxiliary
        if auxiliary:
            self.aux_head = nn.Linear(width, class_count)

    def forward(self, images):
        features = self.blocks(self.stem(images)).mean((2, 3))
        return self.head(features) + (self.aux_head(features) if self.auxiliary == "used" else 0)


class MaliciousPickle:
    def __reduce__(self):
        return open, ("executed", "w")


def serialize(contents, **options):
    buffer = io.BytesIO()
    torch.save(contents, buffer, **options)
    return buffer.getvalue()


def create_weights(prefix="", seed=1, **arguments):
    return Network(seed, **arguments).state_dict(prefix=prefix)


def compute_logits(contents, **arguments):
    checkpoint = contents if isinstance(contents, bytes) else serialize(contents)
    spec = ModelSpec(module=f"{__file__}:Network", arguments=arguments)
    return build_model("mine", spec, checkpoint)(IMAGES)


def assert_loads(contents, **arguments):
    torch.testing.assert_close(compute_logits(contents, **arguments), Network(1).eval()(IMAGES))


LAYOUTS = {
    "safetensors": safetensors.torch.save(create_weights("module.")),
    "objects": {
        "state_dict": create_weights(),
        "args": argparse.Namespace(output=Path("runs"), rate=np.float32(0.1)),
        "best": np.float64(0.9),
        "confusion": np.eye(2),
        "history": defaultdict(list, loss=[1.0]),
        "hyper_parameters": AttributeDict(rate=0.1),
    },
    "lightning": {"state_dict": create_weights("classifier.") | {"ce.weight": torch.ones(5)}},
    "loss_beside_layers": create_weights() | {"loss_fn.weight": torch.ones(5)},
    "equal_copies": {"net": create_weights("a.") | create_weights("b.a.")},
    "nested": {"run": [{"best": create_weights("_orig_mod.module.")}]},
    "counters": create_weights() | {"step": torch.tensor(3.0), "head.calls": torch.tensor(2)},
    "no_counters": {key: value for key, value in create_weights().items() if "batches" not in key},
    "wider_teacher": {"teacher": create_weights(width=6), "student": create_weights()},
    "deeper_teacher": {"teacher": create_weights(depth=2), "student": create_weights()},
    "extra_auxiliary_head": create_weights(auxiliary="unused"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_are_found_in_any_layout(layout):
    assert_loads(LAYOUTS[layout])


@pytest.mark.parametrize(
    "contents",
    [
        {"state_dict": create_weights(seed=2), "state_dict_ema": create_weights()},
        {"model": create_weights(seed=2), "model_ema": create_weights("module.")},
        create_weights(seed=2) | create_weights("ema."),
        {"ema": create_weights("online_model.", seed=2) | create_weights("ema_model.")},
    ],
)
def test_ema_weights_take_precedence_and_are_logged(contents, caplog):
    caplog.set_level("INFO", "vea_dist")
    assert_loads(contents)
    assert "EMA weights" in caplog.text


def test_layers_outside_the_model_are_logged(caplog):
    caplog.set_level("INFO", "vea_dist")
    assert_loads(create_weights("model.") | {"normalizer.mean": torch.zeros(3)})
    assert "normalizer.mean" in caplog.text


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (create_weights(depth=2), r"another architecture.*Unexpected keys: blocks\.1\.weight"),
        (create_weights() | {"norm.weight": torch.ones(4)}, r"Unexpected keys: norm\.weight"),
        ({"net": create_weights(depth=0)}, r"Missing keys: blocks\.0\.weight"),
        (create_weights(class_count=7), r"head\.weight is \(7, 4\).*Is `classes` set"),
        (create_weights(width=6), r"other `arguments`: stem\.0\.weight is \(6, 3, 1, 1\)"),
        ({"last": create_weights(), "best": create_weights(seed=2)}, "'last.' and 'best.'"),
        (nn.Linear(2, 2), r"torch\.nn\.modules\.linear\.Linear.*never run"),
        ({"model": nn.Linear(2, 2), "rng": torch.get_rng_state()}, "never run"),
        ({"epoch": 3}, "no tensors"),
        (serialize(create_weights())[:-40], "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rejection_names_its_cause(contents, message):
    with pytest.raises(InputError, match=message):
        compute_logits(contents)


def test_the_legacy_format_is_named():
    contents = {"state_dict": create_weights(), "args": argparse.Namespace()}
    with pytest.raises(InputError, match=r"before torch 1\.6"):
        compute_logits(serialize(contents, _use_new_zipfile_serialization=False))


def test_pickled_code_beside_the_weights_is_not_executed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_loads({"model": create_weights(), "callback": MaliciousPickle()})
    assert not Path("executed").exists()


def test_an_auxiliary_head_may_be_absent_only_if_evaluation_does_not_call_it():
    assert_loads(create_weights(), auxiliary="unused")
    with pytest.raises(InputError, match="no matching weights for aux_head"):
        compute_logits(create_weights(), auxiliary="used")


@pytest.mark.parametrize("arguments", [{}, {"transform_input": False}])
def test_googlenet_transforms_its_input_unless_arguments_say_otherwise(arguments):
    network = torchvision.models.googlenet(
        num_classes=3, init_weights=False, aux_logits=False, transform_input=not arguments
    )
    images = torch.rand(4, 3, 64, 64)
    torch.optim.swa_utils.update_bn([images], network)
    spec = ModelSpec(classes=3, size=64, mean=0, std=1, arguments=arguments)
    model = build_model("torchvision:googlenet", spec, serialize(network.state_dict()))
    torch.testing.assert_close(model(images), network.eval()(images), atol=1e-3, rtol=1e-3)


def test_a_torchvision_vit_is_built_at_the_size_of_its_published_weights():
    with torch.device("meta"):
        model = build_model(
            "torchvision:vit_b_16.IMAGENET1K_SWAG_E2E_V1", ModelSpec(pretrained=False)
        )
    assert [module.image_size for module in model.modules() if hasattr(module, "image_size")] == [
        384
    ]


def test_the_hub_prefix_has_one_spelling():
    with pytest.raises(InputError, match="Unknown model"):
        validate_model_name("hf_hub:timm/resnet18", ModelSpec())
