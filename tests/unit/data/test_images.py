"""`vea prepare` on image files of each format, name and state of corruption."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.data import create_image, encode_image, get_file_versions, read_json, read_shards
from webdataset.tariterators import base_plus_ext

from vea_dist import InputError
from vea_dist.data import images
from vea_dist.data.image_directory import create_keys

ORANGE = (200, 100, 50)


def create_solid_image(mode="RGB"):
    return Image.new("RGB", (40, 24), ORANGE).convert(mode)


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


GREY16 = Image.fromarray(np.full((24, 40), 100 * 257, np.uint16))
FORMATS = {
    "a.JPG": (encode_image(create_solid_image(), "JPEG", quality=100), ORANGE),
    "a.Png": (encode_image(create_solid_image()), ORANGE),
    "a.WEBP": (encode_image(create_solid_image(), "WEBP", lossless=True), ORANGE),
    "a.bmp": (encode_image(create_solid_image(), "BMP"), ORANGE),
    "a.TIFF": (encode_image(create_solid_image(), "TIFF"), ORANGE),
    "really-png.jpeg": (encode_image(create_solid_image()), ORANGE),
    "grey.png": (encode_image(Image.new("L", (9, 300), 77)), (77, 77, 77)),
    "one-bit.png": (encode_image(Image.new("1", (1, 1), 1)), (255, 255, 255)),
    "palette.png": (encode_image(create_solid_image().quantize(4)), ORANGE),
    "cmyk.jpg": (encode_image(create_solid_image("CMYK"), "JPEG", quality=100), ORANGE),
    "opaque.png": (encode_image(create_solid_image("RGBA")), ORANGE),
    "half.png": (encode_image(Image.new("RGBA", (8, 8), (0, 0, 0, 128))), (127, 127, 127)),
    "hidden.png": (encode_image(create_solid_image().quantize(4), transparency=0), (255, 255, 255)),
    "16.png": (encode_image(GREY16), (100, 100, 100)),
    "16.tif": (encode_image(GREY16, "TIFF"), (100, 100, 100)),
    "float.tif": (encode_image(Image.new("F", (8, 8), 0.2), "TIFF"), (51, 51, 51)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_image_format_keeps_its_colour(vea, tmp_path, name):
    content, colour = FORMATS[name]
    vea("prepare", source=write_files(tmp_path / "in", {name: content}), size=224, out="out")
    (sample,) = read_shards("out").values()
    assert sample["name"] == name
    assert sample["pixels"].shape == (224, 224, 3)
    assert np.abs(sample["pixels"] - colour).max() <= ("jp" in name.lower())


def test_exif_rotation_is_applied():
    stored = Image.new("L", (32, 16))
    stored.paste(255, (0, 0, 16, 16))  # white on the left, which a viewer shows on top
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = images.decode_image(encode_image(stored, "JPEG", exif=exif), "a")
    assert pixels.shape == (32, 16, 3)
    assert pixels[:14].min() > 250
    assert pixels[18:].max() < 5


def test_the_whole_image_is_kept_unless_crop_is_set(vea, tmp_path):
    wide = Image.new("L", (90, 30), 255)
    wide.paste(0, (25, 0, 65, 30))
    source = write_files(tmp_path / "in", {"a.png": encode_image(wide)})
    vea("prepare", source=source, out="whole", size=18)
    vea("prepare", source=source, out="centre", size=18, crop=0.875)
    assert read_shards("whole")["a"]["pixels"][9, [0, 9, 17], 0].tolist() == [255, 0, 255]
    assert read_shards("centre")["a"]["pixels"].max() == 0


def test_special_file_names_are_kept_and_other_files_ignored(vea, tmp_path):
    names = [
        "a.b.c.png",
        "two words.png",
        "potter's.png",
        "猫.png",
        "犬.png",
        "x/same.png",
        "y/same.png",
        "same.jpg",
        "__init__.png",
        "[1]*.png",
        "n" * 200 + ".png",
    ]
    files = {name: encode_image(Image.new("L", (8, 8), index)) for index, name in enumerate(names)}
    other_files = dict.fromkeys(
        [".DS_Store", "._same.jpg", "Thumbs.db", "notes.txt", "__MACOSX/a.png"], b"x"
    )
    vea(
        "prepare",
        source=write_files(tmp_path / "in", files | other_files),
        labels="none",
        out="out",
        size=8,
    )
    values_by_name = {
        sample["name"]: sample["pixels"].max() for sample in read_shards("out").values()
    }
    assert values_by_name == {name: index for index, name in enumerate(names)}
    vea("export", data="out", out="pngs")
    assert len(list((tmp_path / "pngs").rglob("*.png"))) == len(names)
    assert np.asarray(Image.open("pngs/y/same.png")).max() == names.index("y/same.png")


def test_a_symlinked_directory_is_followed(vea, tmp_path):
    write_files(
        tmp_path,
        {
            "elsewhere/a.png": encode_image(create_solid_image()),
            "in/n01443537/b.png": encode_image(create_solid_image()),
        },
    )
    (tmp_path / "in/n01440764").symlink_to(tmp_path / "elsewhere")
    vea("prepare", source="in", out="out")
    assert {key: sample["label"] for key, sample in read_shards("out").items()} == {"a": 0, "b": 1}


@given(st.sets(st.text("aA._-/ é'0", min_size=1, max_size=6), max_size=12))
def test_keys_are_unique_and_webdataset_does_not_split_them(stems):
    keys = create_keys(
        [
            f"{stem}x.{suffix}"
            for stem in sorted(stems)
            for suffix in ("png", "jpg")[: 1 + len(stem) % 2]
        ]
    )
    assert len({key.casefold() for key in keys}) == len(keys)
    assert all(base_plus_ext(f"{key}.png") == (key, "png") and key[0] not in "._" for key in keys)


NOISE_JPEG = encode_image(create_image(5, size=64), "JPEG")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bad.png", b""),
        ("bad.png", b"text"),
        ("bad.jpg", NOISE_JPEG[:-200]),
        ("bad.png", encode_image(create_image(5))[:-200]),
        ("bad.HEIC", b"\0\0\0 ftypheic"),
    ],
    ids=range(5),
)
def test_a_corrupt_image_stops_the_run_unless_skipped(vea, tmp_path, name, content):
    source = write_files(
        tmp_path / "in", {"a.png": encode_image(create_solid_image()), name: content}
    )
    assert f"{name} is not a readable image" in vea.run_expecting_error(
        "prepare", source=source, out="out", shard_size=1
    )
    vea("prepare", "--skip-corrupt", source=source, out="out")
    assert read_json("out/manifest.json")["skipped"] == [name]
    assert list(read_shards("out")) == ["a"]


@given(st.sampled_from(sorted(FORMATS)), st.integers(0, 400), st.binary(min_size=1, max_size=3))
def test_a_corrupt_image_is_decoded_or_rejected(name, offset, corruption):
    content = FORMATS[name][0]
    try:
        pixels = images.decode_image(
            content[:offset] + corruption + content[offset + len(corruption) :],
            name,
            images.ResizeCrop(8),
        )
    except InputError:
        return
    assert (pixels.shape, pixels.dtype) == ((8, 8, 3), np.uint8)


def test_a_missing_or_empty_source_is_rejected(vea, tmp_path):
    assert "nowhere does not exist" in vea.run_expecting_error(
        "prepare", source="nowhere", out="out"
    )
    assert "only a.txt" in vea.run_expecting_error(
        "prepare", source=write_files(tmp_path / "in", {"a.txt": b""}), out="out"
    )


def test_a_rerun_rewrites_nothing_and_rejects_other_settings(vea, tmp_path):
    source = write_files(
        tmp_path / "in",
        {f"{index}.bmp": encode_image(create_image(index), "BMP") for index in range(3)},
    )
    vea("prepare", source=source, out="out", shard_size=2)
    before = get_file_versions(tmp_path / "out", "*")
    vea("prepare", source=source, out="out", shard_size=2)
    assert "size=32 (stored), 64 (requested)" in vea.run_expecting_error(
        "prepare", source=source, out="out", shard_size=2, size=64
    )
    write_files(source, {"0.bmp": encode_image(create_image(9), "BMP")})
    assert "images=" in vea.run_expecting_error("prepare", source=source, out="out", shard_size=2)
    assert get_file_versions(tmp_path / "out", "*") == before


def test_the_pixel_cache_size_does_not_change_the_shards(vea, image_directory, clean, monkeypatch):
    monkeypatch.setattr("vea_dist.data.image_source.MAX_CACHE_BYTES", 4 * 3 * 32**2)
    vea(
        "prepare",
        source=image_directory,
        labels=image_directory / "labels.csv",
        size=32,
        shard_size=5,
        out="out",
    )
    assert read_json("out/manifest.json")["shards"] == read_json(clean / "manifest.json")["shards"]
