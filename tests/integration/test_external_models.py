"""Models of transformers and of other runtimes, through the commands."""

import csv
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from support.data import read_shards
from support.models import SIZE, write_model_config
from support.transformers_models import build_transformers_vit
from torch import nn


def predict_with_numpy(images):
    return -np.abs(images.mean((1, 2, 3))[:, None] * 255 - (np.arange(10) * 25 + 12))


class NumpyRuntimeModel(nn.Module):
    """The wrapper of docs/models.md: no parameters and no gradient."""

    def forward(self, images):
        return torch.from_numpy(predict_with_numpy(images.detach().cpu().numpy()))


@pytest.fixture
def options(image_directory):
    return {"source": image_directory, "labels": image_directory / "labels.csv", "out": "out"}


def read_adversarial_predictions(run_name):
    """Return the stored images, shape (B, H, W, 3), and the target's predictions on them."""
    samples = read_shards(f"out/{run_name}/adversarial").values()
    with open(f"out/{run_name}/results.predictions.csv") as file:
        predictions = [int(row["adversarial"]) for row in csv.DictReader(file)]
    return np.stack([sample["pixels"] for sample in samples]), predictions


def test_another_runtime_is_a_target_but_not_a_surrogate(vea, options):
    config = write_model_config(served={"module": f"{__file__}:NumpyRuntimeModel"})
    options |= {"method": "ens", "epsilon": "30/255"}
    reject = partial(vea.run_expecting_error, "run", *config, **options)
    assert "served is not differentiable" in reject(surrogates="served", targets="bright")
    vea("run", *config, surrogates="bright", targets="served", **options)
    pixels, predictions = read_adversarial_predictions("ens_mi")
    assert predictions == predict_with_numpy(pixels / 255).argmax(1).tolist()


def test_a_transformers_directory_is_a_surrogate_and_a_target(vea, options):
    net, processor = build_transformers_vit(), transformers.ViTImageProcessor(size=SIZE)
    net.save_pretrained("model")
    processor.save_pretrained("model")
    name = "transformers:model"
    assert f"{name} is ready" in vea("fetch", targets=name)
    vea("run", surrogates=name, targets=name, method="vea-plus", passes=2, **options)
    pixels, predictions = read_adversarial_predictions("vea-plus_mi")
    logits = net(**processor(list(pixels), return_tensors="pt")).logits
    assert predictions == logits.argmax(1).tolist()


def test_other_models_do_not_import_transformers():
    script = (
        "import sys, vea_dist; vea_dist.Attack(vea_dist.load_model('test_vit', pretrained=False));"
        "sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
