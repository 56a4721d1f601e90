"""Tasks with one channel and with non-square images, from YAML alone."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from PIL import Image
from sklearn.datasets import load_digits
from support.data import read_json, read_shards
from support.models import write_model_config
from torch import nn

from vea_dist import Attack
from vea_dist.data.images import ResizeCrop
from vea_dist.models.classifier import Classifier
from vea_dist.models.defences import resize_and_pad

TEST_COUNT = 40


def build_network(channels, height, width):
    features = 8 * (height // 4) * (width // 4)
    return nn.Sequential(
        nn.Conv2d(channels, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(features, 10)
    )


def write_task(channels, height, width):
    """Train two digit classifiers, and write their checkpoints and held-out images."""
    digits, labels = load_digits(return_X_y=True)
    images = F.interpolate(torch.tensor(digits).view(-1, 1, 8, 8).float() / 16, (height, width))
    images, labels = (images * 255).round().repeat(1, channels, 1, 1) / 255, torch.tensor(labels)
    models = {}
    for seed, name in enumerate(["surrogate", "target"]):
        torch.manual_seed(seed)
        network = build_network(channels, height, width)
        optimizer = torch.optim.Adam(network.parameters(), 0.01)
        for rows in torch.randint(TEST_COUNT, len(images), (150, 64)):
            optimizer.zero_grad()
            F.cross_entropy(network(images[rows]), labels[rows]).backward()
            optimizer.step()
        torch.save(network.state_dict(), f"{name}.pt")
        models[name] = {
            "module": f"{__file__}:build_network",
            "arguments": {"channels": channels, "height": height, "width": width},
            "checkpoint": f"{name}.pt",
            "channels": channels,
            "size": [height, width],
        }
    Path("images").mkdir()
    for index, image in enumerate(images[:TEST_COUNT]):
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(f"images/{index}.png")
    Path("labels.csv").write_text("".join(f"{i}.png,{labels[i]}\n" for i in range(TEST_COUNT)))
    accuracy = (network(images).argmax(1) == labels)[:TEST_COUNT].float().mean().item()
    return models, accuracy


@pytest.mark.parametrize(("norm", "epsilon"), [("linf", 64 / 255), ("l2", 6)])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 24, 40)])
def test_a_task_runs_from_yaml_within_its_budget(vea, shape, norm, epsilon):
    models, accuracy = write_task(*shape)
    experiment = {"models": models, "source": "images", "labels": "labels.csv", "out": "out"}
    experiment |= {"surrogates": ["surrogate"], "targets": ["target", "target+resize-pad"]}
    experiment |= {"method": "ens", "base": "mi+di+ti", "norm": norm, "epsilon": epsilon}
    Path("experiment.yaml").write_text(yaml.safe_dump(experiment))
    vea("run", config="experiment.yaml", allow_chance=False)

    clean, adversarial = read_shards("out/clean"), read_shards("out/ens_mi+di+ti/adversarial")
    changes = np.stack([adversarial[key]["pixels"] - clean[key]["pixels"] for key in clean]) / 255
    assert changes.shape == (TEST_COUNT, *shape[1:], 3)
    assert shape[0] == 3 or (changes == changes[..., :1]).all()
    norms = np.linalg.norm(changes.reshape(TEST_COUNT, -1), {"linf": np.inf, "l2": 2}[norm], axis=1)
    assert 0.7 * epsilon < norms.min() <= norms.max() <= epsilon
    metrics = read_json("out/ens_mi+di+ti/results.json")["targets"]["target"]
    assert metrics["clean_accuracy"] == pytest.approx(accuracy)
    assert metrics["asr_on_correct"] > 0.5
    vea("verify", data="out/ens_mi+di+ti/adversarial")


@pytest.mark.parametrize(("norm", "epsilon"), [("linf", 0.2), ("l2", 3)])
def test_a_grey_model_gets_a_grey_perturbation_on_colour_images(norm, epsilon):
    torch.manual_seed(0)
    network, pixels = build_network(1, 8, 8), torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8)
    model = Classifier(network, name="grey", channels=1)
    attack = Attack(model, method="ens", norm=norm, epsilon=epsilon)
    change = attack.on_bytes(pixels, [0, 1], ["a", "b"]).int() - pixels
    assert change.any()
    assert (change == change[:, :1]).all()
    grey = np.array(Image.fromarray(pixels[0].permute(1, 2, 0).numpy()).convert("L"))
    expected = network(torch.tensor(grey)[None, None] / 255)
    torch.testing.assert_close(model(pixels[:1] / 255), expected, atol=2e-3, rtol=0)


def test_attack_takes_one_channel_tensors():
    torch.manual_seed(0)
    network, images = build_network(1, 8, 8), torch.rand(2, 1, 8, 8).requires_grad_()
    F.cross_entropy(network(images), torch.tensor([0, 1])).backward()
    expected = (images + 0.1 * images.grad.sign()).clamp(0, 1)
    attack = Attack(network, method="ens", steps=1, epsilon=0.1, precision=32)
    torch.testing.assert_close(attack(images, [0, 1]), expected)


@pytest.mark.parametrize(
    ("shape", "expected", "unexpected"),
    [((1, 32, 32), "set channels: 1", "size:"), ((3, 16, 16), "size: [HEIGHT", "channels:")],
)
def test_a_wrong_input_shape_names_the_option(vea, clean, shape, expected, unexpected):
    arguments = dict(zip(("channels", "height", "width"), shape, strict=True))
    models = write_model_config(
        mine={"module": f"{__file__}:build_network", "arguments": arguments}
    )
    options = {"data": clean, "clean": clean, "targets": "mine", "out": "r.json"}
    message = vea.run_expecting_error("evaluate", *models, **options)
    assert "(1, 3, 32, 32)" in message
    assert expected in message
    assert unexpected not in message


@pytest.mark.parametrize("size", [[16, 24], "16,24", "[16, 24]"])
def test_size_takes_a_height_and_a_width(vea, image_directory, size):
    vea("prepare", source=image_directory, labels="none", size=size, out="out")
    assert read_shards("out")["p00"]["pixels"].shape == (16, 24, 3)
    vea("prepare", source=image_directory, labels="none", out="out")
    assert "one integer or" in vea.run_expecting_error("prepare", source=".", size=[8] * 3, out="o")


def test_a_crop_and_a_defence_keep_the_aspect_ratio():
    image = Image.new("L", (60, 60), 255)
    image.paste(0, (0, 12, 60, 48))
    assert np.asarray(ResizeCrop((8, 16), crop=0.9).apply(image)).max() == 0
    assert resize_and_pad(torch.rand(2, 3, 16, 40), 30).shape == (2, 3, 16, 40)
