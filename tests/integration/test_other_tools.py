"""Another tool's adversarial images, scored from directories, and the measured perturbation."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.data import encode_image, read_json, write_tar

from vea_dist.data.name_matching import match_names
from vea_dist.errors import InputError

SHAPES = [(20, 36), (40, 24), (20, 36), (9, 9)]
OPTIONS = {
    "data": "adv",
    "clean": "in",
    "labels": "labels.csv",
    "targets": "bright",
    "out": "r.json",
}


def write_image(path, value, shape=(20, 36)):
    """The brightness model predicts the class `value // 25`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((*shape, 3), value, np.uint8)).save(path)


def write_pairs(changes, directory="adv", shapes=SHAPES):
    """Write four images of class 2, whose target classes are 3, 3, 1 and 1."""
    for index, (change, shape) in enumerate(zip(changes, shapes, strict=True)):
        write_image(f"in/p{index}.bmp", 62, shape)
        write_image(f"{directory}/p{index}.png", 62 + change, shape)
    rows = [f"p{index}.bmp,2,{target}" for index, target in enumerate([3, 3, 1, 1])]
    Path("labels.csv").write_text("\n".join(["filename,label,target", *rows]))


def test_directories_of_mixed_sizes_are_scored_and_measured(vea):
    changes = [25, -25, 4, 0]
    write_pairs(changes)
    printed = vea("evaluate", **OPTIONS, name="Their PGD", epsilon="25/255")
    results = read_json("r.json")
    assert results["targets"]["bright"]["successes"] == "1100"
    assert results["targets"]["bright"]["clean_accuracy"] == 1
    assert results["size"] is None
    norms = [abs(c) / 255 * math.sqrt(3 * h * w) for c, (h, w) in zip(changes, SHAPES, strict=True)]
    psnrs = [20 * math.log10(255 / abs(change)) for change in changes[:3]]
    assert results["perturbation"] == pytest.approx(
        {"max_linf": 25 / 255, "mean_l2": np.mean(norms), "mean_psnr": np.mean(psnrs)}
    )
    assert "Their PGD, epsilon 25/255, 4 images" in printed
    assert "max L-infinity 25/255" in printed


def test_targeted_success_and_accuracy_come_from_the_predictions(vea):
    write_pairs([25, -25, 4, 0])
    vea("evaluate", **OPTIONS, targeted=True)
    assert read_json("r.json")["targets"]["bright"]["successes"] == "1000"
    vea("report", results="r.json", out="report")
    page = Path("report/index.html").read_text()
    assert "accuracy falls from 100% to 50% at measured L-infinity 25/255; 25% of" in page
    assert "other settings" in vea.run_expecting_error("evaluate", **OPTIONS)


def test_class_directories_give_labels_and_identical_images_give_valid_json(vea):
    for directory in ("in/c2", "adv"):
        write_image(f"{directory}/a.png", 62)
    Path("classes.txt").write_text("\n".join(f"c{index}" for index in range(10)))
    printed = vea(
        "evaluate", data="adv", clean="in", classes="classes.txt", targets="bright", out="r.json"
    )
    results = read_json("r.json")
    assert results["targets"]["bright"]["clean_accuracy"] == 1
    assert results["perturbation"] == {"max_linf": 0, "mean_l2": 0, "mean_psnr": None}
    assert "identical" in printed


def test_sorted_classes_include_those_without_an_adversarial_image(vea):
    for index in range(10):
        write_image(f"in/c{index}/a.png", 25 * index + 12)
    write_image("adv/c7/a.png", 190)
    options = OPTIONS | {"classes": "sorted", "allow_missing": True}
    del options["labels"]
    vea("evaluate", **options)
    metrics = read_json("r.json")["targets"]["bright"]
    assert (metrics["clean_accuracy"], metrics["asr"]) == (1, 0)


def test_invalid_pairs_are_named(vea):
    write_pairs([8, 9, 0, 0])
    assert "p1.png is farther than epsilon 8/255" in vea.run_expecting_error(
        "evaluate", **OPTIONS, epsilon="8/255"
    )
    assert "p1.png is farther than L2" in vea.run_expecting_error(
        "evaluate", **OPTIONS, epsilon=1.5, norm="l2"
    )
    write_image("adv/p0.png", 62, (36, 20))
    assert "p0.png has 36x20" in vea.run_expecting_error("evaluate", **OPTIONS)
    write_image("adv/extra.png", 62)
    assert "same name: extra.png" in vea.run_expecting_error("evaluate", **OPTIONS)
    assert not list(Path().glob("r.*"))


def test_missing_adversarial_images_are_an_error_or_counted(vea):
    write_pairs([25, 25, 25, 0])
    Path("adv/p3.png").unlink()
    assert "1 of 4 clean images: p3.bmp" in vea.run_expecting_error("evaluate", **OPTIONS)
    assert "1 of 4 clean images have no" in vea("evaluate", **OPTIONS, allow_missing=True)
    assert read_json("r.json")["targets"]["bright"]["n"] == 3


def test_a_rerun_checks_a_new_budget_and_detects_changed_images(vea):
    write_pairs([25, 0, 0, 0])
    vea("evaluate", **OPTIONS)
    assert "Reusing" in vea("evaluate", **OPTIONS, name="renamed")
    assert read_json("r.json")["name"] == "renamed"
    assert "p0.png is farther" in vea.run_expecting_error("evaluate", **OPTIONS, epsilon="8/255")
    write_image("adv/p0.png", 62)
    assert "other settings" in vea.run_expecting_error("evaluate", **OPTIONS)


def test_an_export_has_the_rates_of_its_shards(vea, clean, image_directory):
    vea(
        "attack",
        data=clean,
        surrogates="cnn",
        method="ens",
        steps=2,
        epsilon="60/255",
        out="shards",
    )
    targets = {"targets": ["bright", "cnn"], "allow_chance": True}
    vea("evaluate", data="shards", **targets, out="shards.json")
    vea("export", data="shards", out="adv")
    vea("evaluate", data="adv", clean=clean, **targets, out="a.json")
    vea(
        "evaluate",
        data="adv",
        clean=image_directory,
        labels="adv/labels.csv",
        **targets,
        out="b.json",
    )
    expected = read_json("shards.json")
    assert expected["perturbation"]["max_linf"] == pytest.approx(60 / 255)
    for actual in map(read_json, ("a.json", "b.json")):
        for field in ("images", "pixels", "perturbation", "adversarial_accuracy"):
            assert actual[field] == expected[field]
        for name, metrics in expected["targets"].items():
            assert actual["targets"][name]["successes"] == metrics["successes"]
    assert "Warning: the perturbations" not in vea("compare", results=["shards.json", "a.json"])
    vea("report", results=["shards.json", "a.json"], out="report")
    assert "None" not in Path("report/details.csv").read_text()


def test_a_large_change_is_reported_by_verify_and_compare(vea):
    write_pairs([100] * 4)
    write_pairs([8] * 4, "small")
    assert "Warning: pixels change by up to 100/255" in vea("verify", data="adv", clean="in")
    assert "farther" in vea.run_expecting_error("verify", data="adv", clean="in", epsilon="8/255")
    assert "epsilon verified" in vea("verify", data="small", clean="in", epsilon="8/255")
    vea("evaluate", **OPTIONS, name="large")
    vea("evaluate", **OPTIONS | {"data": "small", "out": "s.json"}, epsilon="8/255")
    expected = "do not share a budget: measured L-infinity 100/255 and epsilon 8/255"
    assert expected in vea("compare", results=["r.json", "s.json"])
    vea("evaluate", **OPTIONS, epsilon="100/255")
    expected = "The budgets differ: epsilon 100/255 and epsilon 8/255."
    assert expected in vea("compare", results=["r.json", "s.json"])


def test_verify_pairs_shards_without_a_manifest_by_key(vea):
    for name, values in {"in": {"a": 10, "b": 90}, "adv": {"b": 93, "a": 11}}.items():
        members = {
            f"{key}.png": encode_image(Image.new("RGB", (12, 8), (value,) * 3))
            for key, value in values.items()
        }
        write_tar(Path(name, "0.tar"), members)
    assert "max L-infinity 3/255" in vea("verify", data="adv", clean="in")
    shutil.rmtree("in")
    assert "no manifest" in vea.run_expecting_error("verify", data="adv")


def test_names_are_paired_without_guessing():
    assert match_names(["b.png", "a.png"], ["x/a.jpg", "y/b.jpg"]) == {0: "a.png", 1: "b.png"}
    assert match_names(["a.png"], ["a.jpg", "a.png"]) == {1: "a.png"}
    with pytest.raises(InputError, match="matches several"):
        match_names(["a.png"], ["x/a.png", "y/a.png"])
    with pytest.raises(InputError, match="both match"):
        match_names(["a.png", "a.jpg"], ["a.bmp"])
    with pytest.raises(InputError, match="no clean image"):
        match_names(["x/a.png"], ["y/a.png"])
