"""`vea audit` on trained digit classifiers: its numbers, its checks and its gate."""

import logging
import re
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from support.data import get_file_versions, read_json, read_shards
from support.digits import Wrapped, load_digit_images, train_digit_cnn, write_digits

from vea_dist import InputError, audit_targets, cli, run_experiment
from vea_dist.options.loader import format_command, load_options

IMAGE_COUNT, EPSILONS = 100, ["16/255", "32/255"]
WARNINGS = {
    "noise": "no better than random noise",
    "masked": "masked gradients",
    "unconverged": "has not converged",
    "surrogates": "did not fool its own surrogates",
    "count": "too few images",
}


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("digits") / "images", IMAGE_COUNT)


@pytest.fixture
def settings(digits, tmp_path):
    data = {"source": str(digits), "labels": str(digits / "labels.csv")}
    return data | {"out": str(tmp_path / "out"), "batch_size": IMAGE_COUNT, "accelerator": "cpu"}


@pytest.fixture
def audit(settings):
    def run(target=None, surrogate=None, **options):
        models = {
            "targets": {"target": target or train_digit_cnn(0)},
            "surrogates": {"surrogate": surrogate or train_digit_cnn(1)},
        }
        return audit_targets(**settings | models | {"epsilons": EPSILONS} | options)

    return run


@pytest.fixture
def run_command(settings, tmp_path):
    def run(*argv):
        module = f"{Path(__file__).parents[1]}/support/digits.py:train_digit_cnn"
        models = {name: {"module": module, "arguments": {"seed": i}} for i, name in enumerate("ab")}
        config = settings | {"models": models, "targets": "a", "surrogates": "b", "steps": 10}
        (tmp_path / "audit.yaml").write_text(yaml.safe_dump(config))
        return cli.main(["audit", "--config", str(tmp_path / "audit.yaml"), *argv])

    return run


def find_warnings(results):
    sentences = " ".join(results.targets["target"].warnings)
    return {name for name, phrase in WARNINGS.items() if phrase in sentences}


def find_misclassified(model, directory):
    """Return the names of all images in the shards, and of those that `model` gets wrong."""
    samples = read_shards(directory)
    images = torch.stack([torch.tensor(s["pixels"]).permute(2, 0, 1) for s in samples.values()])
    predictions = model(images / 255).argmax(1).tolist()
    pairs = zip(samples.items(), predictions, strict=True)
    return set(samples), {key for (key, sample), predicted in pairs if predicted != sample["label"]}


def test_a_healthy_audit_reports_the_worst_case_of_the_stored_images(audit, tmp_path):
    results, model = audit(epsilons=EPSILONS[::-1]), train_digit_cnn(0)
    target = read_json(tmp_path / "out/audit.json")["targets"]["target"]
    assert target["warnings"] == []
    assert [row["epsilon"] for row in target["epsilons"]] == [16 / 255, 32 / 255]
    keys, wrong = find_misclassified(model, tmp_path / "out/clean")
    assert (target["n"], target["clean_accuracy"]) == (100, len(keys - wrong) / 100)
    correct_keys = dict.fromkeys(("noise", "transfer", "white_box"), keys - wrong)
    for row in target["epsilons"]:
        for kind, method in zip(correct_keys, ("noise", "vea-plus", "pgd"), strict=True):
            (cell,) = tmp_path.glob(f"out/attacks/{method}_*epsilon-{row['epsilon']:g}_*")
            attacked, wrong = find_misclassified(model, cell / "adversarial")
            assert attacked == correct_keys[kind]  # no image whose outcome is known
            correct_keys[kind] = attacked - wrong
            assert row[f"{kind}_accuracy"] == len(correct_keys[kind]) / 100
        assert row["robust_accuracy"] == len(set.intersection(*correct_keys.values())) / 100
        low, high = row["robust_accuracy_interval"]
        assert low < row["robust_accuracy"] < high
    assert row["white_box_accuracy"] < row["transfer_accuracy"] < row["noise_accuracy"] - 0.2
    assert sum(each.n for each in results.targets["target"].classes) == 100
    assert "accuracy falls from" in (tmp_path / "out/report/index.html").read_text().lower()

    versions = get_file_versions(tmp_path / "out", "attacks/*/*/*")
    extended = audit(epsilons=[*EPSILONS, "48/255"])
    assert extended.targets["target"].epsilons[:2] == results.targets["target"].epsilons
    assert versions.items() < get_file_versions(tmp_path / "out", "attacks/*/*/*").items()


def shatter_gradient(images):
    return images.detach() + (images - images.detach()) * torch.sin(1e4 * images.detach() + 1)


@pytest.mark.parametrize("transform", [shatter_gradient, lambda images: (images * 64).round() / 64])
def test_masked_gradients_are_reported(audit, transform):
    results = audit(Wrapped(transform), steps=10)
    assert "masked" in find_warnings(results)
    worst = results.targets["target"].epsilons[-1]
    assert worst.robust_accuracy <= worst.transfer_accuracy < worst.white_box_accuracy


def test_a_target_without_a_gradient_has_no_white_box_accuracy(audit):
    results = audit(Wrapped(torch.Tensor.detach))
    assert find_warnings(results) == {"masked"}
    assert [row.white_box_accuracy for row in results.targets["target"].epsilons] == [None, None]


def test_a_useless_surrogate_is_reported(audit):
    results = audit(surrogate=Wrapped(shatter_gradient, seed=1), steps=20)
    assert find_warnings(results) == {"noise", "surrogates"}


def test_too_few_steps_are_reported(audit):
    assert "unconverged" in find_warnings(audit(steps=1, restarts=1))


def test_too_few_images_are_reported(audit):
    assert "count" in find_warnings(audit(limit=20, steps=10))


@pytest.mark.parametrize(
    ("minimum", "outcome", "code"),
    [(0.5, "pass", 0), (0.88, "inconclusive", 3), (0.999, "fail", 3)],
)
def test_the_gate_sets_the_exit_code(run_command, tmp_path, capfd, minimum, outcome, code):
    assert run_command("--epsilons", "2/255", "4/255", f"--min-robust-accuracy={minimum}") == code
    assert f"Gate: {outcome}." in capfd.readouterr().out
    results = read_json(tmp_path / "out/audit.json")
    assert results["gate"]["outcome"] == outcome
    assert f"--min-robust-accuracy {minimum}" in results["command"]


def test_a_dry_run_never_passes(run_command, capfd):
    assert run_command("--epsilons=8/255", "--pretrained=false", "--min-robust-accuracy=0") == 3
    assert "A dry run" in capfd.readouterr().out


def test_two_processes_give_the_result_of_one(run_command, tmp_path):
    options = "--epsilons=32/255", "--batch-size=50", "--min-robust-accuracy=0.9"
    for count in (1, 2):
        assert run_command(*options, f"--devices={count}", f"--out={tmp_path}/{count}") == 3
    first, second = (read_json(tmp_path / f"{count}/audit.json")["targets"] for count in (1, 2))
    assert first == second


def test_images_without_labels_are_model_labelled(audit):
    results = audit(labels="none", epsilons="32/255", steps=10)
    images = load_digit_images()[0][:IMAGE_COUNT]
    agreement = train_digit_cnn(0)(images).argmax(1) == train_digit_cnn(1)(images).argmax(1)
    assert results.labels == "model-labelled"
    assert results.targets["target"].clean_accuracy == agreement.sum() / 100
    assert results.targets["target"].epsilons[0].robust_accuracy < 0.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilons": [8]}, "Divide 8-bit"),
        ({"epsilons": [0]}, "at least 1/255"),
        ({"epsilons": None, "norm": "l2"}, "needs one or more epsilons"),
        ({"min_robust_accuracy": 50}, "at most 1"),
        ({"surrogates": None}, "surrogates is required: target has 10 classes"),
    ],
)
def test_invalid_options_leave_no_output(audit, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        audit(**options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("limit", [None, 40])
def test_only_correct_keeps_the_images_that_every_model_gets_right(settings, limit):
    blurred = Wrapped(lambda images: (images + images.roll(1, 3)) / 2)
    models = {"surrogates": {"surrogate": train_digit_cnn(1)}, "targets": {"target": blurred}}
    options = settings | models | {"method": "noise", "only_correct": True, "limit": limit}
    results = run_experiment(**options)["noise"]
    images, labels = (tensor[:IMAGE_COUNT] for tensor in load_digit_images())
    is_correct = [model(images).argmax(1) == labels for model in (blurred, train_digit_cnn(1))]
    correct_count = int((is_correct[0] & is_correct[1]).sum())
    assert 40 < correct_count < 90
    assert results.targets["target"].n == (limit or correct_count)
    assert results.targets["target"].clean_accuracy == 1
    assert results.attack.surrogates["surrogate"].clean_accuracy == 1
    assert run_experiment(**options, stages="report")["noise"].targets == results.targets


def test_long_work_is_estimated_first(settings, audit, caplog, monkeypatch):
    monkeypatch.setattr("vea_dist.pipeline.time_estimate.MIN_FLOPS", 1)
    with caplog.at_level(logging.INFO, "vea_dist"):
        audit(epsilons="2/255", steps=1)
    assert re.search(
        r"Estimated time: from \d+ min for a weak model.*attack noise", caplog.text, re.S
    )


def test_the_recorded_command_has_no_secrets():
    models = {"mine": {"module": "nets:build", "arguments": {"token": "hunter2"}}}
    values = {"data": "s3://user:hunter2@bucket/a b", "targets": "mine", "models": models}
    command = shlex.split(format_command("audit", load_options("audit", values | {"out": "o"})))
    assert "hunter2" not in " ".join(command)
    assert command[command.index("--data") + 1] == "s3://bucket/a b"
    assert "--seed" not in command
