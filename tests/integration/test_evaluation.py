"""`vea evaluate` and `vea compare`, on a target model with known predictions."""

import csv
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from support.data import (
    MaliciousPickle,
    create_image,
    encode_image,
    get_file_versions,
    read_json,
    read_shards,
    write_tar,
)
from support.loggers import CrashingLogger, SimulatedCrashError
from support.models import MODELS, Counting, describe_module, write_model_config

from vea_dist import evaluate_targets
from vea_dist.models.classifier import Classifier
from vea_dist.models.inspection import hash_weights


def write_shard(name, predictions, labels=range(8)):
    members = {}
    for key, (brightness, label) in enumerate(zip(predictions, labels, strict=True)):
        members |= {
            f"{key}.png": encode_image(create_image(brightness)),
            f"{key}.cls": str(label).encode(),
        }
    return write_tar(Path(name), members)


@pytest.fixture
def attacked(vea, clean):
    vea("attack", data=clean, surrogates="bright", method="ens", epsilon="30/255", out="out")
    return "out"


def test_rates_intervals_and_differences_have_the_expected_values(vea):
    clean = write_shard("clean.tar", [0, 1, 2, 3, 4, 5, 9, 9])
    output = vea(
        "evaluate",
        data=write_shard("a.tar", [9, 9, 9, 3, 4, 5, 9, 7]),
        clean=clean,
        targets="bright",
        out="r.json",
    )
    score = read_json("r.json")["targets"]["bright"]
    assert [score[key] for key in ("n", "clean_accuracy", "asr", "asr_on_correct")] == [
        8,
        0.75,
        0.5,
        0.5,
    ]
    assert score["asr_interval"] == pytest.approx([0.2152, 0.7848], abs=1e-4)
    assert output.split("bright")[-1].split()[:6] == ["75.0", "50.0", "21.5", "to", "78.5", "50.0"]
    with open("r.predictions.csv") as file:
        assert [
            row["adversarial"] + row["success"] for row in csv.DictReader(file)
        ] == "91 91 91 30 40 50 91 70".split()  # noqa: SIM905

    vea(
        "evaluate",
        data=write_shard("b.tar", [9, 1, 2, 3, 4, 5, 9, 7]),
        clean=clean,
        targets="bright",
        out="s.json",
    )
    assert vea("compare", results=["r.json", "s.json"]).split()[-6:-3] == ["50.0", "25.0", "+25.0"]
    vea(
        "evaluate",
        data=write_shard("c.tar", [0, 1], [0, 1]),
        clean=clean,
        targets="bright",
        out="t.json",
    )
    assert "cannot be paired" in vea.run_expecting_error("compare", results=["r.json", "t.json"])


@pytest.mark.parametrize(
    ("option", "target_classes"),
    [({"targeted": True}, [1, 2, 3]), ({"target_class": 2}, [2, 2, 2])],
)
def test_a_targeted_attack_is_scored_on_reaching_its_class(vea, clean, option, target_classes):
    vea(
        "attack",
        data=clean,
        surrogates="bright",
        method="ens",
        base="i",
        steps=9,
        epsilon="25/255",
        out="out",
        **option,
    )
    assert [entry["target"] for entry in read_shards("out").values()][:3] == target_classes
    assert "targeted" in vea("evaluate", data="out", targets="bright", out="r.json")
    # epsilon allows a change of one class, but not from class 9 to class 0.
    expected = "1111111110111" if "targeted" in option else "01-100000001-"
    assert read_json("r.json")["targets"]["bright"]["successes"] == expected


def test_a_renamed_surrogate_is_white_box_and_excluded_from_means(vea, attacked):
    models = write_model_config(alias=describe_module("Brightness"))
    output = vea(
        "evaluate",
        *models,
        "--allow-chance",
        data=attacked,
        targets=["alias", "one", "two", "cnn"],
        out="r.json",
    )
    results = read_json("r.json")
    scores = results["targets"]
    assert [(entry["white_box"], entry["group"]) for entry in scores.values()] == [
        (True, "cnn"),
        (False, "vit"),
        (False, "vit"),
        (False, "cnn"),
    ]
    assert results["groups"]["cnn"]["asr"] == scores["cnn"]["asr"]
    assert results["groups"]["all"]["asr"] == pytest.approx(
        np.mean([scores[name]["asr"] for name in ("one", "two", "cnn")])
    )
    assert "alias (white-box)" in output


def test_weights_are_hashed_before_a_forward_pass_changes_them(vea, clean):
    models = write_model_config(m=describe_module("Counting"))
    attack = partial(vea, "attack", *models, data=clean, surrogates="m", method="ens", out="out")
    attack()
    expected = hash_weights(Classifier(Counting(), name="m"))
    assert read_json("out/manifest.json")["settings"]["models"]["m"]["weights"] == expected
    assert "finished already" in attack()


def test_chance_accuracy_is_rejected_with_off_by_one_labels_as_the_first_cause(vea):
    shifted = write_shard("a.tar", range(8), range(1, 9))
    message = vea.run_expecting_error(
        "evaluate", data=shifted, clean=shifted, targets="bright", out="r.json"
    )
    assert "Likely causes: labels off by one (shifted by one, they give 100%)" in message
    assert [path.name for path in Path().iterdir()] == ["a.tar"]


def test_a_module_with_299_pixels_and_1001_classes_from_yaml_alone(vea, clean):
    surrogate = write_model_config(m=describe_module("Brightness", logits=1000))
    vea("attack", *surrogate, data=clean, surrogates="m", method="ens", out="out")
    spec = describe_module("Brightness", size=299, logits=1001, first=1, as_list=True) | {
        "size": 299
    }
    options = {"data": "out", "targets": "m", "out": "r.json"}
    assert "needs class_offset: 1" in vea.run_expecting_error(
        "evaluate", *write_model_config(m=spec), **options
    )
    vea("evaluate", *write_model_config(m=spec | {"classes": 1001, "class_offset": 1}), **options)
    assert read_json("r.json")["targets"]["m"]["clean_accuracy"] == 1


@pytest.mark.parametrize("saved_as", ["safetensors", "state dict", "lightning"])
def test_a_fine_tuned_10_class_checkpoint_from_yaml_alone(vea, attacked, clean, saved_as):
    samples = read_shards(clean).values()
    images = (
        torch.tensor(np.stack([entry["pixels"] for entry in samples])).permute(0, 3, 1, 2) / 255
    )
    labels = torch.tensor([entry["label"] for entry in samples])
    torch.manual_seed(0)
    net = timm.create_model("resnet10t", num_classes=10).eval().requires_grad_(False)
    features = net.forward_head(net.forward_features((images - 0.4) / 0.3), pre_logits=True)
    net.fc.weight.copy_((features.pinverse() @ torch.eye(10)[labels]).T)
    net.fc.bias.zero_()
    if saved_as == "safetensors":
        safetensors.torch.save_file(net.state_dict(), "weights")
    else:
        wrapped = {
            "epoch": 3,
            "state_dict": {f"net.module.{key}": value for key, value in net.state_dict().items()},
        }
        torch.save(wrapped if saved_as == "lightning" else net.state_dict(), "weights")

    spec = {
        "architecture": "resnet10t",
        "checkpoint": "weights",
        "size": 32,
        "mean": 0.4,
        "std": [0.3] * 3,
    }
    options = {"data": attacked, "targets": "mine", "out": "r.json"}
    assert "Is `classes` set" in vea.run_expecting_error(
        "evaluate", *write_model_config(mine=spec), **options
    )
    assert "another architecture" in vea.run_expecting_error(
        "evaluate",
        *write_model_config(mine=spec | {"architecture": "vit_tiny_patch16_224"}),
        **options,
    )
    vea("evaluate", *write_model_config(mine=spec | {"classes": 10}), **options)
    assert read_json("r.json")["targets"]["mine"]["clean_accuracy"] == 1


def test_code_in_a_checkpoint_or_a_manifest_is_never_run(vea, attacked):
    torch.save({"model": MaliciousPickle()}, "weights.pt")
    models = write_model_config(mine={"architecture": "resnet10t", "checkpoint": "weights.pt"})
    assert "never run" in vea.run_expecting_error(
        "evaluate", *models, data=attacked, targets="mine", out="r.json"
    )
    Path("planted.py").write_text("open('exploded', 'w')")
    manifest = read_json("out/manifest.json")
    manifest["settings"]["models"]["bright"]["module"] = "planted.py:make"
    manifest["settings"]["surrogates"] = ["planted.py:make"]
    Path("out/manifest.json").write_text(json.dumps(manifest))
    vea("evaluate", data=attacked, targets="bright", out="r.json")
    vea("report", results="r.json", out="report")
    assert not Path("exploded").exists()


def test_moved_outputs_are_still_scored(vea, clean):
    shutil.copytree(clean, "old/clean")
    vea("attack", data="old/clean", surrogates="bright", method="ens", out="old/out")
    Path("old").rename("new")
    evaluate = partial(vea, "evaluate", data="new/out", targets="bright")
    evaluate(out="together.json")
    Path("new/clean").rename("moved")
    assert "--clean" in vea.run_expecting_error("evaluate", **evaluate.keywords, out="r.json")
    assert "checksum of new/out differs" in vea.run_expecting_error(
        "evaluate", **evaluate.keywords, clean="new/out", out="r.json"
    )
    evaluate(clean="moved", out="r.json")
    assert read_json("r.json") == read_json("together.json")


def test_an_interrupted_evaluation_resumes_and_a_finished_one_is_reused(vea, attacked):
    evaluate = partial(vea, "evaluate", data=attacked, targets="bright", batch_size=1)
    evaluate(out="expected.json")
    logger = CrashingLogger(crash_at=6)
    options = {"data": attacked, "targets": "bright", "models": MODELS, "accelerator": "cpu"}
    with pytest.raises(SimulatedCrashError):
        evaluate_targets(**options, batch_size=1, logger=logger, out="r.json")
    evaluate_targets(**options, batch_size=3, logger=logger, out="r.json")
    # A chunk is four batches: 13 images are 4 + 4 + 4 + 1, and the missing 9 fit in one of 12.
    assert logger.calls == [
        *(("evaluate/clean", index) for index in range(4)),
        *(("evaluate/adversarial", index) for index in (0, 1, 0)),
    ]
    assert read_json("r.json") == read_json("expected.json")
    before = get_file_versions(Path(), "r.*")
    assert "bright" in evaluate(out="r.json")
    assert "targets=" in vea.run_expecting_error(
        "evaluate", data=attacked, targets="cnn", out="r.json"
    )
    assert get_file_versions(Path(), "r.*") == before


def test_a_defence_is_applied_before_the_target_model(vea):
    data = write_shard("a.tar", range(8))
    vea(
        "evaluate",
        "--allow-chance",
        data=data,
        clean=data,
        targets=["bright", "bright+bit-depth:1"],
        out="r.json",
    )
    assert [entry["successes"] for entry in read_json("r.json")["targets"].values()] == [
        "00000000",
        "01111111",
    ]
    assert "Did you mean 'jpeg'" in vea.run_expecting_error(
        "evaluate", data=data, targets="bright+jpg", out="s.json"
    )
