"""Hugging Face parquet files as the source of `vea prepare`."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.data import create_image, encode_image, get_file_versions, read_json, read_shards
from support.parquet import write_parquet

from vea_dist.data.source_discovery import open_source
from vea_dist.storage import filesystem

CONTENTS = [encode_image(create_image(index % 10, index)) for index in range(13)]
PATHS = [f"p{index:02d}.png" for index in range(13)]
LABELS = [index % 10 for index in range(13)]
PETS = {"label": ["cat", "dog", "eel"]}


def write_split(directory, split="test"):
    for index, rows in enumerate((slice(0, 7), slice(7, 13))):
        path = f"{directory}/{split}-{index:05d}-of-00002.parquet"
        write_parquet(path, CONTENTS[rows], PATHS[rows], label=LABELS[rows])


def read_labels(directory="out"):
    return [sample["label"] for sample in read_shards(directory).values()]


@pytest.mark.parametrize("source", ["hub", "hub/data", "hub/data/test-*.parquet"])
def test_shards_equal_those_of_the_same_images_in_a_directory(vea, image_directory, source):
    write_split("hub/data")
    Path("hub/README.md").touch()
    Path("labels.csv").write_text("\n".join(map("{},{}".format, PATHS, LABELS)))
    vea("prepare", source=image_directory, labels="labels.csv", shard_size=5, out="expected")
    vea("prepare", source=source, shard_size=5, out="out")
    assert read_json("out/manifest.json") == read_json("expected/manifest.json")
    assert read_json("out/manifest.json")["settings"]["size"] == 32
    assert read_labels() == LABELS


def test_a_missing_shard_is_rewritten_and_changed_rows_are_rejected(vea):
    write_split("hub")
    options = {"source": "hub", "shard_size": 4, "size": 16, "out": "out"}
    vea("prepare", **options)
    expected = read_json("out/manifest.json")
    Path("out/shard-000001.tar").unlink()
    Path("out/manifest.json").unlink()
    versions = get_file_versions(Path("out"))
    vea("prepare", **options)
    assert read_json("out/manifest.json") == expected
    assert versions.items() < get_file_versions(Path("out")).items()
    write_parquet("hub/test-00001-of-00002.parquet", CONTENTS[:6], PATHS[7:], label=LABELS[7:])
    assert "images=" in vea.run_expecting_error("prepare", **options)


def test_missing_and_repeated_paths_get_keys_that_do_not_depend_on_the_location(vea, tmp_path):
    paths = [None, "a.png", "a.png", "", "b.png"]
    for index in range(2):
        write_parquet(f"hub/val/{index:04d}.parquet", CONTENTS[:5], paths, label=LABELS[:5])
        paths[-1] = "c.png"
    vea("prepare", source="hub", out="out")
    vea("prepare", source=f"file://{tmp_path}/hub/val/*.parquet", out="again")
    samples = read_shards("out")
    assert list(samples) == list(read_shards("again"))
    assert [sample["name"] for sample in samples.values()] == [
        *("0000-000000", "0000-000001/a.png", "0000-000002/a.png", "0000-000003", "b.png"),
        *("0001-000000", "0001-000001/a.png", "0001-000002/a.png", "0001-000003", "c.png"),
    ]
    assert read_labels() == LABELS[:5] * 2


def test_the_columns_of_cifar_100_are_recognised(vea):
    names = {"fine_label": ["cat", "dog", "eel"], "coarse_label": ["mammal", "fish"]}
    columns = {"coarse_label": [1, 0], "fine_label": [2, 1]}
    write_parquet("a.parquet", CONTENTS[:2], image_column="img", class_names=names, **columns)
    assert "column fine_label" in vea("prepare", source="a.parquet", out="out")
    manifest = read_json("out/manifest.json")
    assert (manifest["classes"], manifest["class_names"]) == (3, ["cat", "dog", "eel"])
    assert read_labels() == [2, 1]


@pytest.mark.parametrize(("labels", "class_names"), [([0, 2], PETS), (["cat", "eel"], None)])
def test_a_class_list_gives_named_classes_its_indices(vea, labels, class_names):
    write_parquet("a.parquet", CONTENTS[:2], class_names=class_names, label=labels)
    Path("classes.txt").write_text("ant\neel\ndog\ncat\n")
    vea("prepare", source="a.parquet", classes="classes.txt", out="out")
    assert read_labels() == [3, 1]
    assert read_json("out/manifest.json")["class_names"] == ["ant", "eel", "dog", "cat"]


def test_minus_one_means_unlabelled(vea):
    write_parquet("all.parquet", CONTENTS[:2], class_names=PETS, label=[-1, -1])
    assert "model-labelled" in vea("prepare", source="all.parquet", out="all")
    assert read_labels("all") == [None, None]
    assert read_json("all/manifest.json")["classes"] is None
    write_parquet("some.parquet", CONTENTS[:4], label=[-1, 1, None, 2])
    assert "--skip-unlisted" in vea.run_expecting_error("prepare", source="some.parquet", out="out")
    vea("prepare", source="some.parquet", skip_unlisted=True, out="out")
    assert read_labels() == [1, 2]


def test_unreadable_rows_are_named_or_skipped(vea):
    write_parquet("a.parquet", [CONTENTS[0], b"text", None, CONTENTS[3]], label=[0, 1, 2, 3])
    message = vea.run_expecting_error("prepare", source="a.parquet", out="out")
    assert "(row 1 of a.parquet) is not a readable image" in message
    vea("prepare", source="a.parquet", skip_corrupt=True, out="out")
    assert read_labels() == [0, 3]
    assert read_json("out/manifest.json")["skipped"] == ["a-000001", "a-000002"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"fine_label": [0], "category": [1]}, "any of the columns fine_label, category"),
        ({"label": [3], "class_names": PETS}, "the label 3 is out of range"),
        ({"label": [-2]}, "the label -2 is out of range"),
        ({"label": [0.5]}, "the label 0.5 is neither"),
        ({"label": [[0, 1]]}, "the label [0, 1] is neither"),
        ({"label": ["cat"]}, "need a class list"),
    ],
)
def test_invalid_labels_are_rejected(vea, columns, expected):
    write_parquet("a.parquet", CONTENTS[:1], **columns)
    assert expected in vea.run_expecting_error("prepare", source="a.parquet", out="out")


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("train-00000-of-00001.parquet", "hub/test-*.parquet, hub/train-*.parquet"),
        ("train/0000.parquet", "hub/test-*.parquet, hub/train/*.parquet"),
        ("train.parquet", "hub/test-*.parquet, hub/train.parquet"),
        ("preview.png", "both images (preview.png) and parquet files"),
        ("test-00002-of-00002.parquet", "different label columns or class names"),
    ],
)
def test_a_directory_of_several_datasets_is_rejected(vea, other, expected):
    write_split("hub")
    write_parquet(f"hub/{other}", CONTENTS[:1], class_names=PETS, label=[0])
    assert expected in vea.run_expecting_error("prepare", source="hub", out="out")


def test_other_files_are_rejected(vea):
    pq.write_table(pa.table({"text": ["a"]}), "text.parquet")
    write_parquet("empty.parquet", [])
    Path("truncated.parquet").write_bytes(Path("text.parquet").read_bytes()[:-9])
    Path("a.png").touch()
    for source, expected in {
        "text.parquet": "no column of images",
        "empty.parquet": "no rows",
        "truncated.parquet": "not a readable parquet file",
        "a.png": "must select .parquet files only",
        "missing-*.parquet": "does not exist",
    }.items():
        assert expected in vea.run_expecting_error("prepare", source=source, out="out")


def test_a_missing_extra_is_named(vea, monkeypatch):
    write_split("hub")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "vea-dist[parquet]" in vea.run_expecting_error("prepare", source="hub", out="out")


def test_only_the_row_groups_in_use_are_read(tmp_path, monkeypatch):
    contents = [np.random.default_rng(index).bytes(100_000) for index in range(40)]
    path = write_parquet(tmp_path / "a.parquet", contents, [f"{i}.png" for i in range(40)])
    byte_counts, read_block = [], filesystem.RangeReader.readinto

    def count_bytes(reader, buffer):
        byte_counts.append(read_block(reader, buffer))
        return byte_counts[-1]

    monkeypatch.setattr(filesystem.RangeReader, "readinto", count_bytes)
    images = open_source(str(path)).iter_images(["4.png", "38.png"])
    assert [image.read() for image in images] == [contents[4], contents[38]]
    assert 600_000 < sum(byte_counts) < 1_000_000


def test_files_on_s3_give_the_same_shards(vea, s3):
    write_parquet("hub/test-00000-of-00001.parquet", CONTENTS[:7], label=LABELS[:7])
    s3.files.put("hub/", f"{s3.url}/hub/", recursive=True)
    vea("prepare", source="hub", out="expected")
    for index, source in enumerate((f"{s3.url}/hub", f"{s3.url}/hub/test-*.parquet")):
        vea("prepare", source=source, out=index)
        assert read_json(f"{index}/manifest.json") == read_json("expected/manifest.json")
