"""Inputs that would make a weak model look robust, report an old result, or lose work."""

import csv
import json
import shutil
import threading
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.data import (
    create_image,
    encode_image,
    get_file_versions,
    read_json,
    read_pixels,
    read_shards,
    write_images,
    write_tar,
)
from support.loggers import CrashingLogger, SimulatedCrashError
from support.models import (
    MODELS,
    SURROGATES,
    Brightness,
    build_cnn,
    build_patched_vit,
    describe_module,
    write_model_config,
)
from torch import nn

from vea_dist import attack_shards, tune_parameters
from vea_dist.storage.fingerprint_schemas import AttackFingerprint

RESULTS = "out/ens_mi/results.json"


def describe_local_module(name, **arguments):
    return {"module": f"{__file__}:{name}", "arguments": arguments}


@pytest.fixture
def settings(image_directory):
    return {
        "source": image_directory,
        "labels": image_directory / "labels.csv",
        "surrogates": "bright",
        "targets": "bright",
        "method": "ens",
        "epsilon": "30/255",
        "allow_chance": False,
        "out": "out",
    }


@pytest.fixture
def run(vea, settings):
    return partial(vea, "run", **settings)


@pytest.fixture
def reject(vea, settings):
    return partial(vea.run_expecting_error, "run", **settings)


def read_predictions(target, column="clean", directory="out"):
    with open(f"{directory}/ens_mi/results.predictions.csv") as file:
        return [int(row[column]) for row in csv.DictReader(file) if row["target"] == target]


def read_images(directory):
    pixels = np.stack([sample["pixels"] for sample in read_shards(directory).values()])
    return torch.tensor(pixels).permute(0, 3, 1, 2) / 255


def test_small_images_of_one_size_are_stored_at_it(vea, run):
    assert "13 images of 32x32 pixels" in run()
    assert read_images("out/clean").shape[2:] == (32, 32)
    assert read_json(RESULTS)["size"] == 32
    assert "13 images of 32x32 pixels" in Path("out/report/index.html").read_text()
    shard = write_tar(Path("a.tar"), {"a.png": encode_image(create_image(1, size=20))})
    vea("attack", data=shard, surrogates="bright", method="ens", out="foreign")
    assert read_images("foreign").shape[2:] == (20, 20)


@pytest.mark.parametrize(("target_size", "expected"), [(48, 48), (None, 48), (64, 224)])
def test_other_images_are_stored_at_the_models_common_size(run, target_size, expected):
    source = write_images(Path("mixed"), 3)
    create_image(0, size=300).save(source / "p00.png")
    sized = {
        name: describe_module("Brightness") | {"size": size}
        for name, size in [("a", 48), ("b", target_size)]
    }
    run(*write_model_config(**sized), source=source, surrogates="a", targets="b")
    assert read_images("out/clean").shape[2:] == (expected, expected)


class ConstantModel(Brightness):
    def forward(self, images):
        return super().forward(images) * 1e-3 - torch.arange(10)


@pytest.mark.parametrize("role", ["surrogates", "targets"])
@pytest.mark.parametrize(
    "broken",
    [
        describe_module("build_vit"),
        describe_module("Brightness", first=1),
        describe_module("Brightness") | {"std": 0.2},
    ],
)
def test_a_model_near_chance_stops_the_run_before_any_work(reject, role, broken):
    message = reject(*write_model_config(broken=broken), **{role: ["bright", "broken"]})
    assert f"{role[:-1].title()} broken has an accuracy of" in message
    assert "near chance" in message


@pytest.mark.parametrize("command", ["tune", "attack"])
def test_each_stage_checks_its_surrogates(vea, clean, command):
    options = {"data": clean, "surrogates": SURROGATES, "allow_chance": False, "out": "out"}
    assert "Surrogate one has an accuracy of" in vea.run_expecting_error(command, **options)


def test_predicting_the_majority_class_is_chance(reject):
    Path("in").mkdir()
    labels = [0] * 16 + [5] * 4
    for index, label in enumerate(labels):
        create_image(label, index).save(f"in/{index}.png")
    Path("labels.csv").write_text("".join(f"{i}.png,{label}\n" for i, label in enumerate(labels)))
    models = write_model_config(constant=describe_local_module("ConstantModel"))
    message = reject(*models, source="in", labels="labels.csv", targets="constant")
    assert "80.0% on 20 clean images, which is near chance" in message


def test_corrected_labels_are_accepted_after_an_early_failure(run, reject):
    Path("shifted.csv").write_text("".join(f"p{i:02d}.png,{(i + 1) % 10}\n" for i in range(13)))
    assert "off by one" in reject(labels="shifted.csv")
    run()


@pytest.mark.parametrize("command", ["tune", "attack"])
def test_a_crash_before_any_stored_work_does_not_reserve_out(vea, clean, command):
    options = {"data": clean, "surrogates": SURROGATES, "steps": 1, "out": "out"}
    options |= {"n_calls": 1, "sample_size": 1} if command == "tune" else {}
    run_stage = {"tune": tune_parameters, "attack": attack_shards}[command]
    with pytest.raises(SimulatedCrashError):
        run_stage(**options, models=MODELS, allow_chance=True, logger=CrashingLogger(crash_at=1))
    vea(command, **options, seed=1)


def test_results_record_the_surrogates_accuracy_and_white_box_success(run):
    output = run(epsilon="30/255", base="i")
    results = read_json("out/ens_i/results.json")
    success = results["targets"]["bright"]["asr"]
    assert success > 0.5
    expected = {"n": 13, "clean_accuracy": 1, "white_box_success": success}
    assert results["attack"]["surrogates"] == {"bright": expected}
    assert "Surrogate bright: clean accuracy 100.0%" in output
    assert "bright,13,100.0" in Path("out/report/surrogates.csv").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epsilon": [], "grid": "{norm: [linf, l2]}"}, "norm l2 needs an epsilon"),
        ({"passes": 40}, "passes=40 has no effect on method ens"),
        ({"method": "vea-plus", "steps": 100}, "steps=100 has no effect"),
        ({"grid": "{loop: [1, 2]}"}, "loop=1 has no effect"),
        ({"params": "params.json"}, "params has no effect"),
    ],
)
def test_options_that_would_be_ignored_or_defaulted_are_rejected(vea, settings, change, message):
    options = {name: value for name, value in (settings | change).items() if value != []}
    assert message in vea.run_expecting_error("run", **options)


def test_each_cell_of_a_grid_equals_the_run_without_a_grid(vea, clean):
    run = partial(vea, "run", data=clean, surrogates=SURROGATES, targets="bright", limit=2)
    short = {"steps": 1, "n_calls": 1, "sample_size": 2, "stages": ["tune", "attack"]}
    run(**short, norm="l2", grid="{epsilon: [1, 2], q: [3, 5]}", out="grid")
    run(**short, norm="l2", epsilon=2, out="single")
    tunings = {path.name: read_json(path) for path in Path("grid").glob("params*.json")}
    assert sorted(tuning["settings"]["epsilon"] for tuning in tunings.values()) == [1, 2]
    assert tunings["params_epsilon-2.json"] == read_json("single/params.json")
    expected = read_pixels("single/vea_mi/adversarial")
    assert read_pixels("grid/vea_mi_epsilon-2_q-3/adversarial") == expected


def test_a_grid_over_the_goal_has_two_runs_that_are_shown_apart(vea, run):
    run(target_class=5, grid="{targeted: [false, true]}")
    paths = [f"out/ens_mi_targeted-{value}/results.json" for value in ("false", "true")]
    assert [read_json(path)["attack_settings"]["target_class"] for path in paths] == [None, 5]
    for table, is_targeted in (("success-cnn", False), ("success-cnn-2", True)):
        _, row, _ = Path(f"out/report/{table}.csv").read_text().splitlines()
        assert ("targeted" in row) == is_targeted
    assert "different goals" in vea.run_expecting_error("compare", results=paths)


def test_runs_at_different_sizes_are_not_paired(vea, run):
    run(), run(size=16, out="small")
    paths = [RESULTS, "small/ens_mi/results.json"]
    assert "stored sizes" in vea.run_expecting_error("compare", results=paths)
    vea("report", results=paths, out="report")
    assert "set 2: 13 images of 16x16 pixels" in Path("report/index.html").read_text()


def test_the_effective_epsilon_is_shown_and_recorded(run):
    assert "ens on mi, epsilon 7/255" in run(epsilon=0.031)
    assert read_json(RESULTS)["attack_settings"]["epsilon"] == 7 / 255
    assert "finished already" in run(epsilon="7/255")


def test_a_targeted_rate_counts_no_image_that_began_in_the_target_class(run):
    # `shifted` predicts class 2 for the images of class 1, which also count as class 2 already.
    models = write_model_config(shifted=describe_module("Brightness", first=1))
    output = run(
        *models, targets=["bright", "shifted"], target_class=2, epsilon=0, allow_chance=True
    )
    scores = read_json(RESULTS)["targets"]
    fields = ("n", "n_in_target_class", "asr", "asr_on_correct")
    assert [scores["bright"][field] for field in fields] == [11, 2, 0, 0]
    assert [scores["shifted"][field] for field in fields] == [9, 4, 0, 0]
    assert "bright: 2 already in the target class" in output


class BiasFreeModel(nn.Module):
    def forward(self, images):
        return -((images.relu().mean((1, 2, 3))[:, None] * 255 - 12) / 25 - torch.arange(10)).abs()


def test_an_image_with_a_zero_gradient_is_stored_unchanged_and_counted_apart(
    vea, run, image_directory
):
    source = shutil.copytree(image_directory, Path("in"))
    Image.new("RGB", (32, 32)).save(source / "p00.png")
    run = partial(
        run,
        *write_model_config(free=describe_local_module("BiasFreeModel")),
        source=source,
        surrogates="free",
    )
    assert "Stored unchanged, for lack of a usable gradient: p00.png" in run()
    assert read_shards("out/ens_mi/adversarial")["p00"]["pixels"].max() == 0
    results = read_json(RESULTS)
    score = results["targets"]["bright"]
    assert (score["n"], score["n_unchanged"], score["successes"][0]) == (12, 1, "-")
    assert results["attack"]["unchanged"] == ["p00.png"]
    vea("verify", data="out/ens_mi/adversarial")

    Image.new("RGB", (32, 32)).save(source / "p10.png")
    assert "over 5% of 13" in vea.run_expecting_error(
        *run.args, **run.keywords | {"shard_size": 13, "out": "more"}
    )


EXTERNAL_WEIGHTS = """
import torch

class Model(torch.nn.Module):
    def forward(self, images):
        centers = torch.tensor(eval(open({path!r}).read()))
        return -(images.mean((1, 2, 3))[:, None] * 255 - centers).abs() / 10
"""


@pytest.fixture
def external_model():
    """Return a function that writes a model whose weights are outside its state dict."""

    def write(name, centers):
        Path(f"{name}.txt").write_text(repr(centers))
        Path(f"{name}.py").write_text(EXTERNAL_WEIGHTS.format(path=f"{name}.txt"))
        return {"module": f"{name}.py:Model"}

    return write


CENTERS = [25.0 * index + 12 for index in range(10)]


@pytest.mark.parametrize("role", ["surrogates", "targets"])
def test_a_model_that_computes_something_else_never_gets_the_old_result(
    run, reject, external_model, role
):
    models = write_model_config(mine=external_model("mine", CENTERS))
    run(*models, **{role: "mine"})
    assert f"Reusing {RESULTS}" in run(*models, **{role: "mine"})
    external_model("mine", [center + 3 for center in CENTERS])
    assert "models.mine.signature" in reject(*models, **{role: "mine"})


def test_an_edit_that_the_probe_images_miss_is_scored_again(run, external_model):
    models = write_model_config(mine=external_model("mine", CENTERS))
    run(*models, targets="mine")
    edit = "        images = images.where(images.mean((1, 2, 3), True) > 0.1, 1)\n        centers ="
    Path("mine.py").write_text(Path("mine.py").read_text().replace("        centers =", edit))
    run(*models, targets="mine")
    assert read_json(RESULTS)["targets"]["mine"]["clean_accuracy"] == 11 / 13


class WrappedCnn(nn.Module):
    """`cnn` with another state dict, a temperature and a softmax."""

    def __init__(self):
        super().__init__()
        self.temperature, self.model = nn.Buffer(torch.tensor(2.0)), build_cnn()

    def forward(self, images):
        return (self.model(images) / self.temperature).softmax(1)


def test_white_box_follows_what_a_model_computes(run, external_model):
    models = write_model_config(
        empty=external_model("empty", CENTERS),
        other=external_model("other", CENTERS[::-1]),
        wrapped=describe_local_module("WrappedCnn"),
    )
    targets = ["wrapped", "bright", "other", "one"]
    run(*models, surrogates=["cnn", "empty"], targets=targets, allow_chance=True)
    scores = read_json(RESULTS)["targets"]
    assert [scores[name]["white_box"] for name in targets] == [True, True, False, False]


def build_quantized_model():
    torch.manual_seed(0)
    quantization = torch.ao.quantization
    layers = nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    with warnings.catch_warnings(action="ignore"):
        model.qconfig = quantization.default_qconfig
        quantization.prepare(model, inplace=True)(torch.rand(8, 3, 32, 32))
        return quantization.convert(model)


class LockedModel(Brightness):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def build_half_model():
    return build_cnn().half()


def build_exported_model():
    dynamic_shapes = ({0: torch.export.Dim.AUTO},)
    return torch.export.export(
        build_cnn(), (torch.rand(2, 3, 32, 32),), None, dynamic_shapes=dynamic_shapes
    ).module()


@pytest.mark.parametrize(
    "build",
    [build_patched_vit, build_quantized_model, LockedModel, build_half_model, build_exported_model],
)
def test_a_target_gives_its_own_predictions(run, build):
    run(
        *write_model_config(mine=describe_local_module(build.__name__)),
        targets="mine",
        allow_chance=True,
    )
    images = read_images("out/ens_mi/adversarial")
    expected = build()(images.half() if build is build_half_model else images).argmax(1)
    assert read_predictions("mine", "adversarial") == expected.tolist()


class RandomModel(nn.Module):
    def forward(self, images):
        return torch.tensor(np.random.randn(len(images), 10)) + torch.randn(len(images), 10)


def test_a_randomised_target_is_seeded_for_each_image_and_side(run):
    models = write_model_config(noise=describe_local_module("RandomModel"))
    run = partial(
        run, *models, targets="noise", allow_chance=True, stages="prepare,attack,evaluate"
    )
    run(), run(out="batched", batch_size=3), run(out="reseeded", seed=1)
    expected = read_predictions("noise")
    assert read_predictions("noise", directory="batched") == expected
    assert len(set(expected)) > 4
    assert read_predictions("noise", "adversarial") != expected
    assert read_predictions("noise", directory="reseeded") != expected


class NanOnBlackModel(Brightness):
    def forward(self, images):
        return super().forward(images).where(images.amax((1, 2, 3))[:, None] > 0, torch.nan)


def test_nan_logits_for_one_image_count_as_an_error(run, image_directory):
    Image.new("RGB", (32, 32)).save(shutil.copytree(image_directory, Path("in")) / "p00.png")
    run(
        *write_model_config(mine=describe_local_module("NanOnBlackModel")),
        source="in",
        targets="mine",
    )
    assert read_predictions("mine")[:2] == [-1, 1]
    assert read_json(RESULTS)["targets"]["mine"]["clean_accuracy"] == 12 / 13


@pytest.mark.parametrize("stages", ["evaluate,report", "report", "attack"])
def test_later_stages_reject_other_settings_for_earlier_ones(run, reject, image_directory, stages):
    run()
    assert "epsilon=" in reject(stages=stages, epsilon="8/255")
    Path("other.csv").write_text(
        (image_directory / "labels.csv").read_text().replace("p00.png,0", "p00.png,1")
    )
    assert "labels=" in reject(stages=stages, labels="other.csv")
    run(stages=stages)


def test_an_added_target_is_scored_on_the_stored_attack(run, reject):
    run()
    before, added = get_file_versions(Path("out/ens_mi/adversarial")), ["bright", "bright+jpeg"]
    assert "Add evaluate to stages" in reject(targets=added, stages="report")
    run(targets=added)
    assert list(read_json(RESULTS)["targets"]) == added
    assert get_file_versions(Path("out/ens_mi/adversarial")) == before


@pytest.mark.parametrize(
    ("option", "mark"),
    [
        ({"pretrained": False}, "random weights"),
        ({"allow_chance": True}, "allow_chance"),
        ({"ignore_labels": True}, "ignore_labels"),
    ],
)
def test_overrides_are_marked_in_the_results_and_the_report(run, option, mark):
    assert mark in run(**option)
    assert read_json(RESULTS)["qualifiers"] == [mark]
    assert mark in Path("out/report/index.html").read_text()


def test_the_users_files_in_out_are_kept(vea, run):
    names = ["clean/progress/notes.txt", "clean/x.partial", "ens_mi/results.progress/notes.txt"]
    for name in names:
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text("mine")
    vea.run_expecting_error(*run.args, **run.keywords | {"surrogates": "one"})
    run()
    assert [Path("out", name).read_text() for name in names] == ["mine"] * 3
    for name, command, options in [
        ("r.predictions.csv", "evaluate", {"targets": "bright", "out": "r.json"}),
        ("new/timing.json", "attack", {"surrogates": "bright", "method": "ens", "out": "new"}),
    ]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("mine")
        assert Path(name).name in vea.run_expecting_error(
            command, data="out/ens_mi/adversarial", **options
        )
        assert Path(name).read_text() == "mine"


def test_a_fingerprint_is_compared_with_its_defaults_filled_in(run, reject):
    run(stages="prepare,attack")
    fingerprint_path = Path("out/ens_mi/adversarial/progress/settings.json")
    Path("out/ens_mi/adversarial/manifest.json").unlink()
    stored = read_json(fingerprint_path)
    complete = AttackFingerprint(**stored["settings"])
    stored["settings"] = complete.model_dump(mode="json", exclude_defaults=True)
    assert "base" not in stored["settings"]
    fingerprint_path.write_text(json.dumps(stored))
    assert "finished already" in run(stages="attack")
    assert "steps=10 (stored), 3 (requested)" in reject(stages="attack", steps=3)


class PartlyReorderedModel(Brightness):
    def forward(self, images):
        return super().forward(images)[:, [0, 1, 2, 4, 5, 6, 7, 8, 9, 3]]


def test_a_partly_wrong_class_order_is_rejected(reject):
    source = write_images(Path("in"), 40)
    models = write_model_config(mine=describe_local_module("PartlyReorderedModel"))
    message = reject(*models, source=source, labels=source / "labels.csv", surrogates="mine")
    assert "30.0% on 40 clean images, but 100.0% with its classes in another order" in message


def test_a_surrogate_with_an_edited_backward_pass_does_not_reuse_the_attack(
    run, reject, external_model
):
    models = write_model_config(mine=external_model("mine", CENTERS))
    run(*models, surrogates="mine")
    source = Path("mine.py").read_text()
    Path("mine.py").write_text(source + "# a comment\n")
    assert "finished already" in run(*models, surrogates="mine")
    edit = "        images = 2 * images.detach() - images\n        centers ="
    Path("mine.py").write_text(source.replace("        centers =", edit))
    assert "gradient_signature" in reject(*models, surrogates="mine")


@pytest.mark.parametrize(("role", "stages"), [("targets", "report"), ("surrogates", "evaluate")])
def test_a_later_stage_alone_rejects_an_edited_model(run, reject, external_model, role, stages):
    models = write_model_config(mine=external_model("mine", CENTERS))
    run(*models, **{role: "mine"})
    run(*models, **{role: "mine"}, stages=stages)
    external_model("mine", [center + 3 for center in CENTERS])
    assert "models.mine.signature" in reject(*models, **{role: "mine"}, stages=stages)


def test_an_explicitly_untargeted_run_takes_no_target_class(reject):
    assert "contradicts target_class=5" in reject(targeted=False, target_class=5)
