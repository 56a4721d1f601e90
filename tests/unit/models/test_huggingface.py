"""`transformers:DIRECTORY`: preprocessing, weights, class names and errors."""

import io
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.models import CLASSES, SIZE
from support.transformers_models import build_transformers_vit
from torch import nn

from vea_dist import InputError, load_model
from vea_dist.models.classifier import Classifier
from vea_dist.models.image_processor import measure_preprocessing
from vea_dist.models.inspection import inspect_model
from vea_dist.models.loading import build_model, get_input_size
from vea_dist.options.model import ModelSpec

NAME = "transformers:model"
SQUARE = {"height": SIZE, "width": SIZE}
STATISTICS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
NO_CROP = {"do_resize": False, "do_center_crop": False}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_model(net=None, **config_entries):
    net = build_transformers_vit() if net is None else net
    net.save_pretrained("model")
    transformers.ViTImageProcessor(size=SQUARE, **STATISTICS).save_pretrained("model")
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | config_entries))
    return net


def create_pixels(height=SIZE, width=SIZE):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (2, 3, height, width), dtype=torch.uint8, generator=generator)


def assert_same_logits(model, net):
    processor, pixels = transformers.AutoImageProcessor.from_pretrained("model"), create_pixels()
    expected = net(**processor(pixels, return_tensors="pt")).logits
    torch.testing.assert_close(model(pixels / 255), expected, atol=1e-4, rtol=1e-4)


def apply_preprocessing(preprocessing, pixels):
    return Classifier(nn.Flatten(), name="inputs", **preprocessing)(pixels / 255)


@pytest.mark.parametrize(
    ("family", "options", "size"),
    [
        ("ViT", {"size": {"height": 24, "width": 40}, **STATISTICS}, (24, 40)),
        ("ViT", {"size": 24, "do_normalize": False}, (24, 24)),
        ("ViT", {"size": 24, "do_rescale": False, "image_mean": 128, "image_std": 64}, (24, 24)),
        ("ViT", {"size": 24, "rescale_factor": 1 / 127.5}, (24, 24)),
        ("ViT", {"do_resize": False}, None),
        ("DeiT", {"size": 40, "crop_size": 24}, (24, 24)),
        ("ConvNext", {"size": {"shortest_edge": 24}, "crop_pct": 0.875}, (24, 24)),
        ("CLIP", {"size": {"shortest_edge": 28}, "crop_size": 24}, (24, 24)),
        ("MobileViT", {"size": 40, "crop_size": 24}, (24, 24)),  # reverses the channels
        ("EfficientNet", {"size": 24, "rescale_offset": True, **STATISTICS}, (24, 24)),
    ],
)
def test_preprocessing_equals_the_processors_at_the_stored_size(family, options, size):
    processor = getattr(transformers, f"{family}ImageProcessor")(**options)
    preprocessing = measure_preprocessing(processor, 3, "net")
    assert preprocessing.get("size") == size
    pixels = create_pixels(*size or ())
    expected = processor(pixels, return_tensors="pt", **NO_CROP).pixel_values.flatten(1)
    actual = apply_preprocessing(preprocessing, pixels)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("resample", [0, 1, 2, 3])
def test_resampling_equals_the_processors_up_to_rounding(resample):
    processor = transformers.ViTImageProcessor(size=20, resample=resample, do_normalize=False)
    pixels = create_pixels() // 2 + 64  # the processor clips overshoots after each axis
    expected = processor(pixels, return_tensors="pt").pixel_values.flatten(1)
    actual = apply_preprocessing(measure_preprocessing(processor, 3, "net"), pixels)
    assert (actual - expected).abs().max() < 1.5 / 255


def test_a_processor_that_returns_no_image_is_rejected():
    processor = transformers.ImageGPTImageProcessor(clusters=[[0, 0, 0], [1, 1, 1]], size=8)
    with pytest.raises(InputError, match=r"ImageGPTImageProcessor.*`module`"):
        measure_preprocessing(processor, 3, "net")


@pytest.mark.parametrize(
    "class_name", ["ViTForImageClassification", "DeiTForImageClassificationWithTeacher"]
)
def test_a_directory_gives_the_logits_of_transformers_in_float32(class_name):
    net = save_model(build_transformers_vit(class_name).bfloat16(), return_dict=False)
    model = load_model(NAME)
    assert_same_logits(model, net.float())
    assert model.class_names is None
    assert get_input_size(NAME, ModelSpec()) == SIZE
    assert inspect_model(model, ModelSpec(), SIZE).group == "vit"


def test_a_model_with_one_channel_takes_grey_images():
    net = save_model(build_transformers_vit(num_channels=1))
    processor = transformers.ViTImageProcessor(size=SQUARE, image_mean=[0.3], image_std=[0.2])
    processor.save_pretrained("model")
    images = create_pixels()[:, :1] / 255
    actual = load_model(NAME)(images.expand(-1, 3, -1, -1))
    torch.testing.assert_close(actual, net((images - 0.3) / 0.2).logits, atol=1e-4, rtol=1e-4)


def test_class_names_follow_the_indices_and_class_offset():
    save_model(id2label={index: f"class {index}" for index in reversed(range(CLASSES))})
    names = [f"class {index}" for index in range(CLASSES)]
    assert load_model(NAME).class_names == names
    assert (
        build_model("mine", ModelSpec(architecture=NAME, class_offset=1)).class_names == names[1:]
    )
    assert load_model(NAME, pretrained=False).class_names is None


@pytest.mark.parametrize("writer", ["save_pretrained", "torch.save"])
def test_a_checkpoint_replaces_the_weights_and_the_head(writer):
    save_model(build_transformers_vit("ViTModel"))
    trained, buffer = build_transformers_vit(num_labels=3), io.BytesIO()
    if writer == "torch.save":
        torch.save({"model": trained.state_dict()}, buffer)
    else:
        trained.save_pretrained("trained")
        buffer.write(Path("trained/model.safetensors").read_bytes())
    assert_same_logits(build_model(NAME, ModelSpec(classes=3), buffer.getvalue()), trained)


def test_a_directory_without_a_processor_needs_size_mean_and_std():
    net = save_model()
    Path("model/preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"no readable preprocessor_config.json.*set mean, std in"):
        build_model(NAME, ModelSpec(size=SIZE))
    model, images = build_model(NAME, ModelSpec(size=SIZE, mean=0, std=1)), create_pixels() / 255
    torch.testing.assert_close(model(images), net(images).logits)


def test_a_backbone_without_a_head_is_rejected():
    save_model(build_transformers_vit("ViTModel"))
    with pytest.raises(InputError, match=r"no weights for classifier.bias, classifier.weight"):
        load_model(NAME)


@pytest.mark.parametrize(
    ("config_entries", "spec", "message"),
    [
        ({"id2label": {0: "a", 1: "b"}}, {}, r"classifier.bias is \(10,\) in the weights and \(2,"),
        ({}, {"arguments": {"num_labels": 3}}, r"\(10,\) in the weights and \(3,\) in the model"),
        ({}, {"arguments": {"trust_remote_code": True}}, "ViTConfig, which has no trust_remote"),
        ({"model_type": "bert"}, {}, "'bert', for which transformers has no image classifier"),
        ({"auto_map": {"AutoModelForImageClassification": "code.Net"}}, {}, "own code.*never run"),
    ],
)
def test_an_unusable_configuration_is_rejected(config_entries, spec, message):
    save_model(**config_entries)
    with pytest.raises(InputError, match=message):
        build_model(NAME, ModelSpec(**spec))


class CreatesFileWhenUnpickled:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_pickled_weights_load_but_pickled_code_is_not_run():
    net = save_model()
    Path("model/model.safetensors").unlink()
    with pytest.raises(InputError, match=r"model\.safetensors") as raised:
        load_model(NAME)
    assert "vea fetch" not in str(raised.value)
    torch.save(net.state_dict(), "model/pytorch_model.bin")
    assert_same_logits(load_model(NAME), net)
    torch.save(net.state_dict() | {"extra": CreatesFileWhenUnpickled()}, "model/pytorch_model.bin")
    with pytest.raises(InputError, match="needs code to load"):
        load_model(NAME)
    assert not Path("unpickled").exists()


def test_a_missing_directory_or_extra_is_named(monkeypatch):
    with pytest.raises(InputError, match=r"neither a hub id nor a directory with a config\.json"):
        load_model("transformers:./absent")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install 'vea-dist\[transformers\]'"):
        load_model(NAME)


def test_timms_prefixes_name_the_prefix_for_a_model_of_transformers(monkeypatch):
    save_model()
    with pytest.raises(InputError, match="Use transformers:model"):
        load_model("local-dir:model")
    monkeypatch.setattr("timm.models._hub.download_from_hf", lambda *_, **__: "model/config.json")
    with pytest.raises(InputError, match="Use transformers:owner/model"):
        load_model("hf-hub:owner/model")
