"""Labels in a shard's JSON, and the options `classes: sorted` and `skip_unlisted`."""

import json
from pathlib import Path

import pytest
from support.data import create_image, encode_image, read_json, read_shards, write_tar

from vea_dist.data.dataset import ShardDataset
from vea_dist.errors import InputError


def read_sample_label(directory, meta, cls):
    members = {"a.png": encode_image(create_image(0)), "a.json": json.dumps(meta).encode()}
    path = write_tar(directory / "a.tar", members | ({"a.cls": cls} if cls else {}))
    return ShardDataset.open(str(path)).entries[0].label


@pytest.mark.parametrize(
    ("meta", "cls", "expected"),
    [
        ({"label": 0}, None, 0),
        ({"cls": 3}, None, 3),
        ({"class": 4.0}, None, 4),
        ({"label": 5, "class": "cat"}, None, 5),
        ({"label": 6}, b"6", 6),
        ({"label": "cat"}, b"7", 7),
        ({"label": None}, None, None),
    ],
)
def test_a_label_in_the_json_is_used(tmp_path, meta, cls, expected):
    assert read_sample_label(tmp_path, meta, cls) == expected


@pytest.mark.parametrize(
    ("meta", "cls", "expected"),
    [
        ({"label": "cat"}, None, "'label' of a.json is 'cat', not an integer"),
        ({"label": True}, None, "is True, not an integer"),
        ({"class": 0.5}, None, "is 0.5, not an integer"),
        ({"label": 1}, b"2", "a.cls is 2 and the field 'label' of a.json is 1"),
        ({"label": 1, "cls": 2}, None, "conflict"),
    ],
)
def test_an_invalid_label_in_the_json_is_rejected(tmp_path, meta, cls, expected):
    with pytest.raises(InputError, match=expected):
        read_sample_label(tmp_path, meta, cls)


def test_sorted_classes_are_numbered_as_in_image_folder(vea):
    for index, directory in enumerate(("cat/dog", "Zebra", "dog", "10", "2")):
        Path("in", directory).mkdir(parents=True)
        create_image(index).save(f"in/{directory}/p{index}.png")
    assert "--classes sorted" in vea.run_expecting_error("prepare", source="in", out="out")
    vea("prepare", source="in", classes="sorted", out="out")
    labels = {key: sample["label"] for key, sample in read_shards("out").items()}
    assert labels == {"p3": 0, "p4": 1, "p1": 2, "p0": 3, "p2": 4}
    assert read_json("out/manifest.json")["class_names"] == ["10", "2", "Zebra", "cat", "dog"]
    assert "needs class directories" in vea.run_expecting_error(
        "prepare", source="in/dog", classes="sorted", out="flat"
    )


def test_images_without_a_row_are_skipped_on_request(vea, image_directory):
    Path("labels.csv").write_text("filename,label\np03.png,n01443537\np11.png,n01440764\n")
    Path("classes.txt").write_text("n01440764 tench, Tinca tinca\nn01443537 goldfish, Carassius\n")
    options = {"source": image_directory, "labels": "labels.csv", "classes": "classes.txt"}
    assert "--skip-unlisted" in vea.run_expecting_error("prepare", **options, out="out")
    assert "skipped 11 images" in vea("prepare", **options, skip_unlisted=True, out="out")
    labels = {key: sample["label"] for key, sample in read_shards("out").items()}
    assert labels == {"p03": 1, "p11": 0}
    assert read_json("out/manifest.json")["class_names"] == ["tench", "goldfish"]
