"""An audit that reuses an output directory, or a config for `vea run`."""

import pytest
from support.data import get_file_versions, read_json
from support.digits import train_digit_cnn, write_digits

from vea_dist import InputError, audit_targets, run_experiment
from vea_dist.options.loader import load_options

AUDIT_OPTIONS = {"epsilons": "32/255", "steps": 1, "restarts": 1, "passes": 1}


@pytest.fixture
def settings(tmp_path):
    source = write_digits(tmp_path / "images", 8)
    models = {"surrogates": {"a": train_digit_cnn(1)}, "targets": {"b": train_digit_cnn(0)}}
    data = {"source": source, "labels": source / "labels.csv", "out": tmp_path / "out"}
    return data | models | {"accelerator": "cpu"}


def test_only_the_transfer_attack_scores_its_surrogates(settings):
    audit_targets(**settings | AUDIT_OPTIONS)
    manifests = map(read_json, settings["out"].glob("attacks/*/adversarial/manifest.json"))
    scored = {m["settings"]["method"]: list(m["attack"]["surrogates"]) for m in manifests}
    assert scored == {"noise": [], "pgd": [], "vea-plus": ["a"]}


def test_more_steps_repeat_only_the_white_box_attack(settings):
    audit_targets(**settings | AUDIT_OPTIONS)
    versions = get_file_versions(settings["out"], "attacks/*/*/*")
    assert (
        "3 steps" in audit_targets(**settings | AUDIT_OPTIONS | {"steps": 3}).attacks["white_box"]
    )
    assert versions.items() < get_file_versions(settings["out"], "attacks/*/*/*").items()
    methods = sorted(path.name.split("_")[0] for path in settings["out"].glob("attacks/*"))
    assert methods == ["noise", "pgd", "pgd", "vea-plus"]


@pytest.mark.parametrize(("first", "second"), [("run", "audit"), ("audit", "run")])
def test_a_report_of_the_other_command_is_not_replaced(settings, first, second):
    commands = {
        "run": lambda: run_experiment(**settings, method="noise"),
        "audit": lambda: audit_targets(**settings | AUDIT_OPTIONS),
    }
    commands[first]()
    with pytest.raises(InputError, match=f"holds the report of `vea {first}`"):
        commands[second]()


def test_an_audit_takes_a_config_for_run(tmp_path, caplog):
    (config := tmp_path / "run.yaml").write_text("extends: small\nsteps: 5")
    keywords = {"config": config, "source": "images", "out": "out"}
    options = load_options("audit", keywords)
    assert (options.epsilons, options.steps, options.limit) == ([8 / 255], 50, 64)
    assert "n_calls, sample_size, steps" in caplog.text
    assert load_options("audit", keywords | {"epsilons": "2/255"}).epsilons == [2 / 255]
    with pytest.raises(InputError, match="n_calls"):
        load_options("audit", keywords | {"n_calls": 3})


def test_a_new_version_of_vea_plus_repeats_only_the_transfer_attack(settings, monkeypatch):
    audit_targets(**settings | AUDIT_OPTIONS)
    monkeypatch.setattr("vea_dist.attacks.methods.vea_plus.VeaPlus.version", 1000)
    audit_targets(**settings | AUDIT_OPTIONS)
    methods = sorted(path.name.split("_")[0] for path in settings["out"].glob("attacks/*"))
    assert methods == ["noise", "pgd", "vea-plus", "vea-plus"]
