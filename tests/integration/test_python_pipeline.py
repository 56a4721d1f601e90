"""The pipeline from Python, the Lightning parts under a user's Trainer, and the loggers."""

import copy
import csv
import gc
import logging
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from support.data import create_batch, get_file_versions, read_json, read_pixels
from support.models import MODELS, Brightness, build_cnn, build_vit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import vea_dist
from vea_dist.surrogates.surrogate import Surrogate

pytestmark = [pytest.mark.usefixtures("vea"), pytest.mark.filterwarnings("ignore:::lightning")]

create_trainer = partial(Trainer, accelerator="cpu", logger=False, enable_progress_bar=False)

METHODS_FILE = """
import torch
import vea_dist

class FirstSurrogate(vea_dist.Method):
    def compute_direction(self, images):
        return self.ensemble.compute_gradient(0, images)

def overshoot(models, images, labels, epsilon, factor=1):
    images.requires_grad_()
    torch.nn.functional.cross_entropy(models[0](images), labels).backward()
    return images + factor * epsilon * images.grad.sign()

def return_nan(models, images, labels, epsilon):
    return images * torch.nan
"""


def test_the_stages_take_modules_in_memory_and_match_the_commands(vea, image_directory, capfd):
    surrogates, target = (
        {"one": nn.Sequential(build_vit(1)).train(), "two": nn.Sequential(build_vit(2))},
        Brightness(),
    )
    before = copy.deepcopy(surrogates["one"])
    common = {"epsilon": "8/255", "steps": 2, "allow_chance": True, "accelerator": "cpu"}
    search = {"n_calls": 2, "sample_size": 2}
    source = {"source": image_directory, "labels": image_directory / "labels.csv"}
    capfd.readouterr()
    manifest = vea_dist.prepare_shards(**source, out=Path("clean"))
    stage = common | {"data": Path("clean"), "surrogates": surrogates}
    parameters = vea_dist.tune_parameters(**stage, **search, out="params.json")
    attacked = vea_dist.attack_shards(**stage, params="params.json", out="adversarial")
    results = vea_dist.evaluate_targets(
        data="adversarial", targets={"bright": target}, out="r.json"
    )
    assert capfd.readouterr() == ("", "")
    assert (manifest.count, attacked.settings.params) == (13, parameters.params)
    assert surrogates["one"].training
    assert all(weight.requires_grad for weight in surrogates["one"].parameters())
    assert str(surrogates["one"]) == str(before)

    vea("run", **source, **common, **search, surrogates=["one", "two"], targets="bright", out="out")
    assert read_pixels("adversarial") == read_pixels("out/vea_mi/adversarial")
    expected = read_json("out/vea_mi/results.json")["targets"]["bright"]
    assert results.targets["bright"].model_dump(mode="json") == expected


def test_an_experiment_returns_each_runs_results(clean):
    options = {"data": clean, "surrogates": {"mine": Brightness()}, "epsilon": 30 / 255}
    options |= {"targets": ["bright"], "models": MODELS, "accelerator": "cpu"}
    results = vea_dist.run_experiment(**options, grid={"method": ["ens", "svre"]}, out="grid")
    assert list(results) == ["ens_mi", "svre_mi"]
    assert results["ens_mi"].targets["bright"].white_box
    assert Path("grid/report/index.html").exists()
    single = vea_dist.run_experiment(**options, method="ens", devices=2, out="single")
    assert single.targets == results["ens_mi"].targets


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": {"mine": build_cnn()}}, "different models named 'mine'"),
        ({"targets": {"other": "resnet18"}}, "must be a torch.nn.Module, not str"),
        ({"epsilom": 0.1}, "Did you mean 'epsilon'"),
        ({"logger": "wandb"}, "logger must be csv, tensorboard or a Logger"),
    ],
)
def test_invalid_keywords_raise_before_any_output(clean, change, message):
    options = {"data": clean, "surrogates": {"mine": Brightness()}, "method": "ens", "out": "out"}
    with pytest.raises(vea_dist.InputError, match=message):
        vea_dist.run_experiment(**options | {"targets": options["surrogates"]} | change)
    assert not Path("out").exists()


def test_attack_module_runs_under_a_plain_trainer():
    attack, (images, labels) = (
        vea_dist.Attack([build_vit()], steps=2, batch_size=1),
        create_batch(5),
    )
    loader = DataLoader(TensorDataset(images, labels), batch_size=2)
    predictions = create_trainer().predict(vea_dist.AttackModule(attack), loader)
    assert list(map(len, predictions)) == [2, 2, 1]
    assert torch.equal(torch.cat(predictions), attack(images, labels))


def test_the_lightning_parts_write_and_resume_what_the_command_writes(vea, clean):
    def predict(seed=0):
        attack = vea_dist.Attack({"one": nn.Sequential(build_vit(1))}, steps=2, seed=seed)
        trainer = create_trainer(callbacks=[vea_dist.ShardWriter(Path("mine"))])
        return trainer.predict(vea_dist.AttackModule(attack), vea_dist.ShardDataModule(clean, 5))

    assert len(predict()) == 3
    vea("attack", data=clean, surrogates="one", steps=2, shard_size=5, out="command")
    assert read_json("mine/manifest.json")["shards"] == read_json("command/manifest.json")["shards"]
    Path("mine/shard-000001.tar").unlink()
    assert [attacked.batch.index for attacked in predict()] == [1]
    vea("evaluate", data="mine", targets="bright", out="r.json")
    with pytest.raises(vea_dist.InputError, match=r"seed=0 \(stored\)"):
        predict(seed=1)


def read_csv_metrics(directory):
    metrics = {}
    with next(directory.rglob("metrics.csv")).open() as file:
        for row in csv.DictReader(file):
            for name, value in row.items():
                metrics.setdefault(name, []).extend([float(value)] if value else [])
    return metrics


def read_tensorboard_metrics(directory):
    events = EventAccumulator(str(next(directory.iterdir()))).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize(
    ("logger", "read"), [("csv", read_csv_metrics), ("TensorBoard", read_tensorboard_metrics)]
)
def test_a_logger_gets_trials_losses_and_throughput(vea, clean, logger, read):
    options = {"surrogates": ["one", "two"], "steps": 2, "n_calls": 2, "sample_size": 2, "limit": 3}
    vea("run", **options, data=clean, targets="bright", logger=logger, out="out")
    metrics = read(Path("out/logs"))
    trials = read_json("out/params.json")["search"]["two"]["mfm"]
    expected = [trial["values"]["rho"] for trial in trials]
    assert metrics["tune/params/two/mfm/rho"] == pytest.approx(expected)
    losses = read_json("out/vea_mi/results.json")["attack"]["losses"]["one"]
    assert metrics["attack/vea_mi/loss/one"] == pytest.approx(losses, abs=1e-3)
    assert min(metrics["attack/vea_mi/images_per_second"]) > 0


def test_the_library_logs_through_logging(image_directory, caplog):
    with caplog.at_level(logging.INFO, "vea_dist"):
        vea_dist.prepare_shards(source=image_directory, labels="none", out="clean")
    assert "holds 13 images" in caplog.text


def test_own_methods_run_in_a_grid_beside_a_baseline_and_resume(vea, clean):
    Path("methods.py").write_text(METHODS_FILE)
    grid = "[{method: [ens, 'methods.py:FirstSurrogate']}, {method: 'methods.py:overshoot'}]"
    options = {"data": clean, "surrogates": "one", "targets": "bright", "out": "out", "grid": grid}
    options |= {"method_arguments": "{factor: 9}"}
    assert "has no parameter 'factor'" in vea.run_expecting_error("run", **options)
    del options["method_arguments"]
    options["grid"] = grid.replace("shoot'}", "shoot', method_arguments: {factor: 9}}")
    vea("run", **options, devices=2)
    baseline, own_class, own_function = sorted(Path("out").glob("*/adversarial"))
    assert read_pixels(own_class) == read_pixels(baseline)
    vea("verify", data=own_function)
    assert read_json(own_function / "manifest.json")["attack"]["cost"]["passes"] == 1
    assert "methods.py:overshoot" in Path("out/report/success-cnn.csv").read_text()

    before = get_file_versions(own_function)
    vea("run", **options)
    assert get_file_versions(own_function) == before
    Path("methods.py").write_text(METHODS_FILE.replace("compute_gradient(0", "compute_gradient(-1"))
    assert "method_source" in vea.run_expecting_error("run", **options)


@pytest.mark.parametrize(
    ("method", "message"), [("methods.py:return_nan", "NaN"), ("missing.py:run", "does not exist")]
)
def test_a_faulty_own_method_is_a_clear_error(vea, clean, method, message):
    Path("methods.py").write_text(METHODS_FILE)
    options = {"data": clean, "surrogates": "one", "method": method, "out": "out"}
    assert message in vea.run_expecting_error("attack", **options)


def test_a_grid_frees_each_attacks_surrogates(vea, clean, monkeypatch, request):
    instances, initialize = weakref.WeakSet(), Surrogate.__init__
    monkeypatch.setattr(Surrogate, "__init__", lambda s, *a: instances.add(s) or initialize(s, *a))
    gc.disable()
    request.addfinalizer(gc.enable)
    options = {"surrogates": "one", "targets": "bright", "method": "ens", "stages": "attack"}
    vea("run", **options, data=clean, grid="{steps: [1, 2]}", out="out")
    assert list(instances) == []
