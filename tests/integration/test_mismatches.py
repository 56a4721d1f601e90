"""Inconsistent inputs, each of which would silently give a wrong result."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from support.data import create_image, encode_image, read_json, read_pixels, read_shards, write_tar
from support.models import describe_module, write_model_config

ENS_OPTIONS = {"method": "ens", "steps": 1}
WIDE_MODELS = {"wide": describe_module("build_vit", classes=20)}


def test_surrogates_with_another_class_count_are_rejected_at_every_stage(
    vea, image_directory, clean
):
    models, cause = (
        write_model_config(**WIDE_MODELS),
        "10 classes, but wide has 20",
    )
    options = ENS_OPTIONS | {"surrogates": "wide"}
    assert cause in vea.run_expecting_error(
        "run", *models, **options, data=clean, targets="bright", out="out"
    )

    Path("classes.txt").write_text("\n".join("abcdefghij"))
    vea(
        "prepare",
        source=image_directory,
        labels=image_directory / "labels.csv",
        classes="classes.txt",
        out="named",
    )
    assert cause in vea.run_expecting_error("attack", *models, **options, data="named", out="out")

    vea("attack", *models, **options, data=clean, out="out")
    message = vea.run_expecting_error("evaluate", data="out", targets="bright", out="r.json")
    assert "20 classes, but bright has 10" in message


def test_ignoring_labels_attacks_the_prediction_and_scores_the_label(vea, image_directory, clean):
    models, options = (
        write_model_config(**WIDE_MODELS),
        ENS_OPTIONS | {"surrogates": "wide"},
    )
    vea("run", *models, **options, data=clean, targets="bright", ignore_labels=True, out="out")
    vea("prepare", source=image_directory, labels="none", size=32, out="unlabelled")
    vea("attack", *models, **options, data="unlabelled", out="predicted")
    assert read_pixels("out/ens_mi/adversarial") == read_pixels("predicted")
    assert read_json("out/ens_mi/results.json")["targets"]["bright"]["clean_accuracy"] == 1


def test_a_pattern_over_all_shards_equals_their_directory(vea, clean):
    vea("attack", **ENS_OPTIONS, surrogates="one", targeted=True, data=f"{clean}/*.tar", out="out")
    assert read_shards("out")["p00"]["pixels"].shape == (32, 32, 3)
    shutil.move("out/progress", "progress")  # as when only the shards and manifest were copied
    assert "is a subset. Pass the directory" in vea.run_expecting_error(
        "verify", data="out/shard-000000.tar"
    )
    for data, out in (("out", "directory.json"), ("out/*.tar", "pattern.json")):
        vea("evaluate", data=data, targets=["bright", "one"], allow_chance=True, out=out)
    assert read_json("pattern.json") == read_json("directory.json")
    shutil.move("progress", "out/progress")
    Path("out/manifest.json").unlink()
    assert "is unfinished" in vea.run_expecting_error(
        "evaluate", data="out/*.tar", targets="one", out="r.json"
    )


@pytest.mark.parametrize("data", ["foreign", "foreign/*.tar"])
def test_a_foreign_manifest_is_ignored_and_an_invalid_one_is_rejected(vea, clean, data):
    Path("foreign").mkdir()
    shutil.copy(clean / "shard-000000.tar", "foreign")
    manifest = Path("foreign/manifest.json")
    manifest.write_text((clean / "manifest.json").read_text()[:30])
    assert "is not valid JSON" in vea.run_expecting_error("export", data=data, out="pngs")
    valid = read_json(clean / "manifest.json")
    for invalid in ({}, {key: valid[key] for key in valid.keys() - {"versions", "shards"}}):
        manifest.write_text(json.dumps(invalid))
        assert "is not a manifest" in vea.run_expecting_error("export", data=data, out="pngs")
    manifest.write_text('{"shard_size": 5, "shards": ["vea-dist/shard-000000.tar"]}')
    assert "is not a manifest" in vea.run_expecting_error("export", data=manifest, out="pngs")
    vea("export", data=data, out="pngs")
    assert len(list(Path("pngs").glob("*.png"))) == 5


def test_shards_without_a_manifest_are_scored_at_their_stored_size(vea, clean):
    shutil.copy(clean / "shard-000000.tar", "copy.tar")
    models = write_model_config(strict=describe_module("Brightness", size=32))
    vea("evaluate", *models, data="copy.tar", clean=clean, targets="strict", out="r.json")
    assert read_json("r.json")["targets"]["strict"]["asr"] == 0


def test_results_do_not_overwrite_a_csv_with_the_same_stem(vea, clean):
    Path("nips.csv").write_text("mine")
    vea("evaluate", data=clean, clean=clean, targets="bright", out="nips.json")
    assert Path("nips.csv").read_text() == "mine"


def test_no_sample_of_a_shard_is_skipped(vea):
    shard = write_tar(
        Path("a.tar"),
        {"a.png": encode_image(create_image(1)), "__b.png": encode_image(create_image(2))},
    )
    vea("export", data=shard, out="pngs")
    assert sorted(path.name for path in Path("pngs").glob("*.png")) == ["__b.png", "a.png"]
    link = tarfile.TarInfo("c.png")
    link.type, link.linkname = tarfile.LNKTYPE, "a.png"
    with tarfile.open(shard, "a") as archive:
        archive.addfile(link)
    assert "c.png is a link" in vea.run_expecting_error("export", data=shard, out="more")


def test_a_symlink_cycle_adds_no_duplicates_and_skipped_files_are_logged(vea):
    Path("in").mkdir()
    create_image(1).save("in/a.png")
    create_image(2).save("in/b.jpg_large", "JPEG")
    Path("in/self").symlink_to(".")
    assert "b.jpg_large" in vea("prepare", source="in", out="out")
    assert list(read_shards("out")) == ["a"]


def test_an_exported_directory_can_be_prepared_again(vea):
    shard = write_tar(Path("a.tar"), {"-a.png": encode_image(create_image(1)), "-a.cls": b"7"})
    vea("export", data=shard, out="pngs")
    vea("prepare", source="pngs", labels="pngs/labels.csv", out="again")
    assert read_shards("again")["-a"]["label"] == 7


def test_an_out_inside_source_is_rejected(vea):
    options = ENS_OPTIONS | {"surrogates": "one", "targets": "bright"}
    assert "out is inside ." in vea.run_expecting_error("run", **options, source=".", out="run")


def test_a_run_at_epsilon_0_needs_no_tuning(vea, clean):
    vea("run", data=clean, surrogates=["one", "two"], targets="bright", epsilon=0, out="out")
    assert read_pixels("out/vea_mi/adversarial") == read_pixels(clean)


class Detached(torch.nn.Module):
    def forward(self, images):
        return images.detach().flatten(1)[:, :10]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"module": f"{__file__}:Detached"}, "is not differentiable"),
        (describe_module("build_vit") | {"checkpoint": "error.txt"}, "is damaged"),
    ],
)
def test_an_unusable_surrogate_is_rejected_before_any_work(vea, clean, spec, cause):
    Path("error.txt").write_text("hello not found")
    options = ENS_OPTIONS | {"data": clean, "surrogates": "mine", "out": "out"}
    assert cause in vea.run_expecting_error("attack", *write_model_config(mine=spec), **options)
