"""The shipped configs: every plan, two runs on toy models, and the paper's architectures."""

from pathlib import Path

import pytest
from support.data import ROOT, read_json, read_shards
from support.models import SMALL_VIT, describe_module, write_model_config

from vea_dist.models.loading import validate_model_name
from vea_dist.options import loader
from vea_dist.options.commands import RunOptions
from vea_dist.options.experiment import ExperimentPlan
from vea_dist.options.model import ModelSpec

MINIMAL_OPTIONS = {"limit": 1, "steps": 1, "n_calls": 1, "sample_size": 1, "out": "out"}
# Shallow, narrow versions of the paper's surrogates. test_paper_surrogates.py has the full ones.
SMALL_ARGUMENTS = {
    "vit": SMALL_VIT,
    "deit": SMALL_VIT,
    "pit": {"img_size": 64, "base_dims": [8, 8, 8], "depth": [1, 1, 1]},
    "visformer": {"img_size": 64, "embed_dim": 48, "depth": [1, 1, 1]},
}
RUN_COUNTS = {
    "paper": 1,
    "small": 1,
    "demo": 2,
    "table1": 20,
    "table2": 20,
    "table3": 32,
    "table4": 5,
    "figure2": 2,
    "figure3": 56,
    "figure4": 32,
    "plus": 12,
}


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "configs").glob("*.yaml")))
def test_a_shipped_config_has_valid_models_and_the_expected_run_count(name):
    config = loader.read_config(name)
    for model in config["surrogates"] + config["targets"]:
        validate_model_name(model, ModelSpec())
    options = loader.build_options(RunOptions, config | {"source": "images", "out": "out"})
    assert len(ExperimentPlan.from_options(options).runs) == RUN_COUNTS[name]


@pytest.mark.parametrize("name", ["table4", "figure2"])
def test_a_shipped_config_runs_on_toy_models(vea, clean, name):
    config = loader.read_config(name)
    names = dict.fromkeys(config["surrogates"] + config["targets"])
    models = {
        model: describe_module("build_vit", seed=seed, depth=1) for seed, model in enumerate(names)
    }
    vea("run", "--config", name, *write_model_config(**models), **MINIMAL_OPTIONS, data=clean)
    assert len(list(Path("out").glob("*/results.json"))) == RUN_COUNTS[name]
    assert Path("out/report/index.html").exists()


def test_the_papers_surrogates_go_through_tune_and_attack(vea, image_directory):
    surrogates = loader.read_config("paper")["surrogates"]
    models = {
        name: {"pretrained": False, "size": 64, "arguments": SMALL_ARGUMENTS[name.split("_")[0]]}
        for name in surrogates
    }
    options = MINIMAL_OPTIONS | {"loop": 1, "size": 64, "stages": "prepare,tune,attack"}
    options |= {"source": image_directory, "labels": image_directory / "labels.csv"}
    configs = "--config", "paper", *write_model_config(**models)
    vea("run", *configs, **options, targets=surrogates[0])
    assert list(read_json("out/params.json")["params"]) == surrogates
    ((key, sample),) = read_shards("out/vea_mi/adversarial").items()
    assert abs(sample["pixels"] - read_shards("out/clean")[key]["pixels"]).max() == 16
