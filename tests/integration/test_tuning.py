"""`vea tune`: the search, its objective and its journal."""

import json
from functools import partial
from pathlib import Path

import pytest
from support.data import get_file_versions, read_json
from support.loggers import CrashingLogger, SimulatedCrashError
from support.models import MODELS, SURROGATES, build_vit

from vea_dist import Attack, tune_parameters
from vea_dist.data.dataset import ShardDataset
from vea_dist.distributed.context import DistributedContext
from vea_dist.options.commands import TuneOptions
from vea_dist.options.groups import ModelOptions
from vea_dist.pipeline import tuning_module
from vea_dist.pipeline.model_cache import ModelCache
from vea_dist.tuning.objective import TransferSuccessMetric, compute_transfer_margins


@pytest.fixture
def tune(vea, clean):
    return partial(
        vea,
        "tune",
        data=clean,
        surrogates=SURROGATES,
        n_calls=3,
        sample_size=4,
        steps=2,
        out="p.json",
    )


def load_tuning_dataset(attack, **options):
    dataset = ShardDataset.open(str(options["data"]))
    return tuning_module.TuningDataset(
        dataset, attack, TuneOptions(**options), DistributedContext()
    )


def test_the_best_trials_values_are_stored_and_attack_uses_them(vea, tune, clean):
    output = tune()
    parameters = read_json("p.json")
    assert list(parameters["params"]) == SURROGATES
    for strategies in parameters["params"].values():
        names = {strategy: list(values) for strategy, values in strategies.items()}
        assert names == {"mhd": ["tau"], "ass": ["s", "xi"], "mfm": ["rho"]}
    for name, strategies in parameters["search"].items():
        for strategy, trials in strategies.items():
            assert len({json.dumps(trial["values"]) for trial in trials}) == 3
            assert (
                parameters["params"][name][strategy]
                == max(trials, key=lambda trial: trial["score"])["values"]
            )
    assert parameters["flat"]  # untrained models misclassify nearly every image in every trial
    assert "Most trials tie" in output
    vea("attack", data=clean, surrogates=SURROGATES, params="p.json", steps=1, out="out")
    assert read_json("out/manifest.json")["settings"]["params"] == parameters["params"]


def test_each_trial_records_the_objective_on_its_own_sample(tune, clean):
    names = ["one", "two", "slow"]
    options = {"data": clean, "surrogates": names, "n_calls": 2, "sample_size": 4, "out": "p.json"}
    tune(**options, only=1, precision=32, batch_size=4)
    trials = read_json("p.journal/surrogate-1.json")["calls"]["ass"]

    models = ModelCache(ModelOptions(models=MODELS))
    attack = Attack(
        {name: models.load(name) for name in names}, steps=2, precision=32, batch_size=4
    )
    dataset = load_tuning_dataset(attack, **options)
    assert dataset.trial_keys[0] != dataset.trial_keys[1]
    for number, (trial, keys) in enumerate(zip(trials, dataset.trial_keys, strict=True)):
        batch, metric = dataset.get_batch(number), TransferSuccessMetric()
        metric.update(compute_transfer_margins(attack, 1, "ass", trial["values"], *batch, keys))
        assert [trial["success"], trial["score"]] == pytest.approx(metric.compute().tolist())


def test_tuning_loads_at_most_max_tuning_images(clean, monkeypatch):
    monkeypatch.setattr("vea_dist.options.commands.MAX_TUNING_IMAGES", 3)
    options = {"data": clean, "surrogates": SURROGATES, "n_calls": 4, "sample_size": 2, "out": "p"}
    assert len(load_tuning_dataset(Attack(build_vit()), **options).images) == 3


def test_an_interrupted_search_resumes_at_the_interrupted_trial(tune):
    tune(out="expected.json")
    logger = CrashingLogger(crash_at=6)
    options = tune.keywords | {"models": MODELS, "allow_chance": True, "accelerator": "cpu"}
    with pytest.raises(SimulatedCrashError):
        tune_parameters(**options, logger=logger)
    assert not Path("p.json").exists()
    tune_parameters(**options, logger=logger)
    assert logger.calls[5] == logger.calls[6] == ("tune/one/ass", 2)
    assert len(logger.calls) == 2 * 3 * 3 + 1
    assert Path("p.json").read_bytes() == Path("expected.json").read_bytes()


def test_one_job_per_surrogate_gives_the_same_parameters_file(tune):
    tune(out="expected.json", n_calls=2)
    assert "when one is tuned too" in tune(only=1, n_calls=2)
    assert not Path("p.json").exists()
    tune(only=0, n_calls=2)
    assert Path("p.json").read_bytes() == Path("expected.json").read_bytes()


def test_a_finished_search_is_reused(vea, tune):
    tune(n_calls=1)
    before = get_file_versions(Path(), "**/*.json")
    assert "finished already" in tune(n_calls=1)
    assert "n_calls=1 (stored), 3 (requested)" in vea.run_expecting_error("tune", **tune.keywords)
    assert get_file_versions(Path(), "**/*.json") == before


def test_tuning_needs_two_surrogates(vea, tune):
    assert "needs two" in vea.run_expecting_error("tune", **tune.keywords | {"surrogates": "one"})
