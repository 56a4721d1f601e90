"""`limit` prepares the images that it would select from the whole prepared source."""

from pathlib import Path

import pytest
from support.data import (
    create_image,
    get_file_versions,
    read_json,
    read_pixels,
    read_shards,
    write_images,
)

from vea_dist.data.dataset import ShardDataset

SAMPLE = ["p02", "p03", "p06", "p08"]  # of the 13 keys, as vea-dist 0.1.0 selects them


@pytest.fixture
def source(vea):
    write_images(Path("in"), 13)
    return {"source": "in", "labels": "in/labels.csv"}


@pytest.fixture
def experiment(source):
    return source | {"surrogates": ["one", "two"], "targets": "bright", "steps": 1, "limit": 4}


def test_only_the_sample_is_read(vea, source, clean):
    for path in Path("in").glob("*.png"):
        if path.stem not in SAMPLE:
            path.write_bytes(b"corrupt")
    vea("prepare", **source, limit=4, size=32, out="out")
    assert read_pixels("out") == {key: read_pixels(clean)[key] for key in SAMPLE}


def test_a_corrupt_image_is_skipped_before_sampling(vea, source):
    Path(f"in/{SAMPLE[0]}.png").write_bytes(b"corrupt")
    assert "--skip-corrupt" in vea.run_expecting_error("prepare", **source, limit=4, out="out")
    vea("prepare", **source, skip_corrupt=True, out="whole")
    expected = [entry.key for entry in ShardDataset.open("whole").sample_entries(4, "limit")]
    for _ in range(2):
        vea("prepare", **source, skip_corrupt=True, limit=4, out="out")
        assert list(read_shards("out")) == expected


def test_the_default_size_depends_on_the_whole_source(vea, source):
    assert "p12" not in SAMPLE
    create_image(2, size=40).save("in/p12.png")
    vea("prepare", **source, limit=4, out="out")
    assert read_json("out/manifest.json")["settings"]["size"] == 224


def test_another_limit_is_rejected_unless_it_selects_the_same_images(vea, source):
    vea("prepare", **source, limit=4, out="out")
    for limit, expected in (({"limit": 5}, "5"), ({}, "unset")):
        message = vea.run_expecting_error("prepare", **source, **limit, out="out")
        assert f"limit=4 (stored), {expected} (requested)" in message
    vea("prepare", **source, limit=13, out="whole")
    vea("prepare", **source, limit=20, out="whole")


def test_a_tuned_run_equals_one_on_the_whole_prepared_source(vea, source, experiment, monkeypatch):
    monkeypatch.setattr("vea_dist.options.commands.MAX_TUNING_IMAGES", 6)
    options = experiment | {"n_calls": 2, "sample_size": 2, "stages": "prepare,tune,attack"}
    vea("prepare", **source, out="whole/clean")  # the whole source, without `limit`
    versions = get_file_versions(Path("whole/clean"), "*.*")
    for out in ("whole", "out", "out"):
        vea("run", **options, out=out)
    assert get_file_versions(Path("whole/clean"), "*.*") == versions
    assert not list(Path("whole").glob("tuning-pool*"))
    assert list(read_shards("out/clean")) == SAMPLE
    assert len(read_shards("out/tuning-pool_seed-0")) == 6
    assert read_json("out/params.json")["search"] == read_json("whole/params.json")["search"]
    assert read_pixels("out/vea_mi/adversarial") == read_pixels("whole/vea_mi/adversarial")
    vea("verify", data="out/vea_mi/adversarial")


def test_an_untuned_run_prepares_its_sample_alone(vea, experiment):
    options = experiment | {"method": "ens", "stages": "prepare", "out": "out"}
    vea("run", **options)
    assert [path.name for path in Path("out").iterdir()] == ["clean"]
    assert list(read_shards("out/clean")) == SAMPLE
    assert "limit=4 (stored), 6" in vea.run_expecting_error("run", **options | {"limit": 6})
