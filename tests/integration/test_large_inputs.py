"""Reading and decoding follow the images in use, not the size of the input."""

import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from PIL import ImageFile
from support.data import create_image, encode_image, read_json, read_shards, write_images, write_tar

from vea_dist.data import shard_indexer, shard_reader
from vea_dist.data.sampling import sample_keys
from vea_dist.storage.json_document import hash_json

KEYS = [f"k{index:02d}" for index in range(40)]
SAMPLE = sorted(sample_keys(KEYS, 3, "limit"))
UNUSED_KEY = max(set(KEYS) - set(SAMPLE))
ATTACK = {"surrogates": "bright", "method": "ens", "steps": 1, "data": "in", "limit": 3}


def write_input(replaced=None):
    images = {key: encode_image(create_image(1, seed)) for seed, key in enumerate(KEYS)}
    images |= replaced or {}
    for shard in range(4):
        members = {}
        for key in KEYS[10 * shard : 10 * shard + 10]:
            members |= {f"{key}.png": images[key], f"{key}.cls": b"1"}
        write_tar(Path(f"in/{shard}.tar"), members)


@pytest.fixture
def record_calls(monkeypatch):
    def record(owner, name):
        calls, function = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
        return calls

    return record


def test_an_input_is_indexed_once_and_only_its_sample_is_decoded(vea, record_calls):
    write_input({UNUSED_KEY: b"junk"})
    scans, hashes = (
        record_calls(shard_indexer, "scan_shard"),
        record_calls(shard_reader, "hash_shard"),
    )
    decodes = record_calls(ImageFile.ImageFile, "load_prepare")
    vea("attack", **ATTACK, out="out")
    assert (len(scans), len(hashes), len(decodes)) == (4, 0, 2 * 3)  # to validate, and to attack
    assert list(read_shards("out")) == SAMPLE
    decodes.clear()
    vea("attack", **ATTACK, out="out")
    assert (len(scans), len(decodes)) == (4, 0)
    vea("evaluate", data="out", targets="bright", out="r.json")
    assert [shard.location for shard, *_ in scans[4:] + hashes] == ["out/shard-000000.tar"] * 2
    assert f"{UNUSED_KEY} in " in vea.run_expecting_error("verify", data="out")


def test_an_unreadable_image_in_the_sample_is_found_before_tuning(vea):
    write_input({SAMPLE[-1]: b"junk"})
    options = {"surrogates": ["one", "two"], "targets": "bright", "n_calls": 1, "sample_size": 1}
    message = vea.run_expecting_error("run", **options, data="in", limit=3, out="out")
    assert f"{SAMPLE[-1]} in in/" in message


def test_a_copied_input_resumes_and_changed_pixels_do_not(vea):
    write_input()
    vea("attack", **ATTACK, shard_size=2, out="out")
    shutil.copytree("in", "copy", copy_function=shutil.copy)
    vea("attack", **ATTACK | {"data": "copy"}, out="out")
    vea("evaluate", data="out/shard-000001.tar", targets="bright", out="part.json")
    write_input({SAMPLE[0]: encode_image(create_image(1, seed=99))})
    assert "data=" in vea.run_expecting_error("attack", **ATTACK, out="out")
    assert "differs" in vea.run_expecting_error(
        "evaluate", data="out", targets="bright", out="r.json"
    )


def test_a_sample_stored_with_the_hash_of_every_shard_resumes(vea):
    write_input()
    vea("attack", **ATTACK, shard_size=2, out="out")
    shards = sorted(Path("in").iterdir())
    checksum = hash_json([hashlib.sha256(path.read_bytes()).hexdigest() for path in shards])
    stored = read_json("out/progress/settings.json")
    stored["format"], stored["settings"]["data"] = 1, checksum
    Path("out/progress/settings.json").write_text(json.dumps(stored))
    for path in (Path("out/manifest.json"), Path("out/shard-000001.tar")):
        path.unlink()
    assert "1 of 2 shards" in vea("attack", **ATTACK, out="out")
    assert read_json("out/manifest.json")["settings"]["data"] == checksum
    vea("evaluate", data="out", targets="bright", out="r.json")


def test_a_manifest_gives_the_checksum_and_only_shards_in_use_are_hashed(vea, clean, record_calls):
    hashes = record_calls(shard_reader, "hash_shard")
    shutil.copytree(clean, "in")
    vea("attack", **ATTACK | {"limit": 1}, out="out")
    ((used,),) = hashes
    unused = next(path for path in Path("in").glob("*.tar") if str(path) != used.location)
    content = bytearray(unused.read_bytes())
    content[content.index(b"IDAT") + 20] ^= 1
    unused.write_bytes(content)
    assert "checksum" in vea.run_expecting_error("attack", **ATTACK | {"limit": 1}, out="out")
    assert "checksum" in vea.run_expecting_error("verify", data="in")


@pytest.mark.parametrize("has_corrupt_image", [False, True])
def test_a_finished_prepare_decodes_nothing_and_notices_changes(
    vea, record_calls, has_corrupt_image
):
    source = write_images(Path("in"), 4)
    if has_corrupt_image:
        (source / "p03.png").write_bytes(b"junk")
    options = {"source": source, "labels": source / "labels.csv", "skip_corrupt": has_corrupt_image}
    reject = partial(vea.run_expecting_error, "prepare", **options, out="out")
    vea("prepare", **options, out="out")
    decodes = record_calls(ImageFile.ImageFile, "load_prepare")
    vea("prepare", **options, out="out")
    assert not decodes
    labels = options["labels"].read_text()
    options["labels"].write_text(labels.replace("p00.png,0", "p00.png,5"))
    assert "labels=" in reject()
    options["labels"].write_text(labels)
    create_image(3, seed=99).save(source / "p03.png")
    assert "images=" in reject()
