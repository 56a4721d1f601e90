"""`vea attack` on one process: the budget, determinism, resumption and input validation."""

import json
import pickle
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from support.data import (
    MaliciousPickle,
    create_image,
    create_timm_members,
    encode_image,
    get_file_versions,
    read_json,
    read_pixels,
    read_shards,
    write_tar,
)
from support.models import SURROGATES

from vea_dist.data.dataset import ShardDataset
from vea_dist.options.attack import DEFAULT_AUGMENTATION_PARAMS

FAST_OPTIONS = {"surrogates": SURROGATES, "steps": 2, "loop": 1, "shard_size": 4, "out": "out"}


@pytest.fixture
def attack(vea, clean):
    return partial(vea, "attack", data=clean, **FAST_OPTIONS)


@pytest.fixture
def reject(vea, clean):
    return partial(vea.run_expecting_error, "attack", data=clean, **FAST_OPTIONS)


@pytest.mark.parametrize(
    ("epsilon", "levels"), [("16/255", 16), ("0.0627", 15), ("1/255", 1), ("0.03", 7), ("0", 0)]
)
def test_stored_pixels_satisfy_epsilon_at_every_intensity_level(vea, attack, epsilon, levels):
    ramp = np.arange(32 * 32 * 3).reshape(32, 32, 3) % 256
    write_tar(
        Path("ramp.tar"),
        {"a.png": encode_image(Image.fromarray(ramp.astype(np.uint8))), "a.cls": b"3"},
    )
    attack(data="ramp.tar", size=32, epsilon=epsilon)
    change = read_shards("out")["a"]["pixels"] - ramp
    assert (change.min(), change.max()) == (-levels, levels)
    assert "epsilon verified" in vea("verify", data="out")


def test_stored_pixels_satisfy_an_l2_budget(attack, clean):
    attack(norm="l2", epsilon=0.5)
    before = read_shards(clean)
    for key, sample in read_shards("out").items():
        assert 0.45 < np.linalg.norm(sample["pixels"] - before[key]["pixels"]) / 255 <= 0.5


def test_each_image_appears_once_with_its_key_label_and_name(attack, clean):
    output = attack()
    before, after = read_shards(clean), read_shards("out")
    assert [(key, sample["label"], sample["name"]) for key, sample in after.items()] == [
        (key, sample["label"], sample["name"]) for key, sample in before.items()
    ]
    manifest = read_json("out/manifest.json")
    assert [shard["count"] for shard in manifest["shards"]] == [4, 4, 4, 1]
    assert manifest["attack"]["tuning"] == "untuned"
    assert manifest["attack"]["cost"]["passes"] == 6
    assert "untuned" in output
    assert "13/13 images" in output


def test_random_samples_are_independent_of_batch_and_shard_size(vea, attack, image_directory):
    exact = {"base": "mi+di", "precision": 32}
    attack(**exact, batch_size=1)
    vea(
        "prepare",
        source=image_directory,
        labels=image_directory / "labels.csv",
        size=32,
        shard_size=2,
        out="other",
    )
    attack(**exact, batch_size=1, data="other", shard_size=7, out="resharded")
    assert read_pixels("resharded") == read_pixels("out")

    def compute_min_agreement(directory):
        pairs = zip(read_shards("out").values(), read_shards(directory).values(), strict=True)
        return min((one["pixels"] == other["pixels"]).mean() for one, other in pairs)

    attack(**exact, batch_size=3, out="batched")
    attack(**exact, batch_size=1, seed=1, out="reseeded")
    assert compute_min_agreement("batched") > 0.99  # rounding depends on the batch's shape
    assert compute_min_agreement("reseeded") < 0.9


def test_the_same_command_gives_the_same_bytes(attack):
    attack(base="di")
    attack(base="di", out="again")
    for path in [*Path("out").glob("*.tar"), Path("out/manifest.json")]:
        assert path.read_bytes() == Path("again", path.name).read_bytes()


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.sampled_from(["intact", "deleted", "no record", "truncated"]), min_size=4, max_size=4
    ),
    st.booleans(),
)
def test_a_rerun_writes_only_missing_and_corrupt_shards(attack, shard_states, has_manifest):
    out = Path("out")
    attack()
    expected, before = read_pixels(out), get_file_versions(out)
    for index, state in enumerate(shard_states):
        shard = out / f"shard-{index:06d}.tar"
        if state == "deleted":
            shard.unlink()
        elif state == "no record":
            (out / f"progress/{index:06d}.json").unlink()
        elif state == "truncated":
            shard.write_bytes(shard.read_bytes()[:2048])
    if not has_manifest:
        (out / "manifest.json").unlink()
    attack()
    assert read_pixels(out) == expected
    assert [get_file_versions(out)[name] == before[name] for name in sorted(before)] == [
        state in ("intact", "no record") for state in shard_states
    ]
    assert len(ShardDataset.open("out").entries) == 13


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed=0 (stored), 1 (requested)"),
        ({"epsilon": 0.1}, "epsilon=0.06"),
        ({"surrogates": "one"}, "surrogates="),
        ({"limit": 3}, "images=13 (stored), 3 (requested)"),
    ],
)
@pytest.mark.parametrize("finished", [True, False])
def test_different_settings_for_the_same_out_are_rejected(
    attack, reject, change, message, finished
):
    attack()
    if not finished:
        Path("out/manifest.json").unlink()
    before = get_file_versions(Path("out"), "*")
    assert message in reject(**change)
    assert get_file_versions(Path("out"), "*") == before


def test_an_out_with_other_shards_is_rejected(reject, clean):
    assert "other settings" in reject(out=clean)
    write_tar(Path("foreign/a.tar"), {})
    assert "already contains other shards" in reject(out="foreign")


def test_invalid_options_give_a_one_line_error_and_no_output(reject):
    assert "Unknown model 'resnet81'. Did you mean" in reject(surrogates=["one", "resnet81"])
    assert "nowhere does not exist" in reject(data="nowhere")
    assert "16/255" in reject(epsilon=16)
    assert "cnn has no injection point" in reject(surrogates="cnn")
    assert "Target class 10 is out of range" in reject(target_class=10)
    assert "prepared already" in reject(size=64)
    assert "nowhere.json does not exist" in reject(params="nowhere.json")


def test_a_zero_gradient_stops_the_run(reject):
    Path("p.json").write_text(json.dumps({"params": {"one": {"mhd": {"tau": 1}}}}))
    assert "gradient is zero for p00" in reject(surrogates="one", strategies="mhd", params="p.json")


def test_params_are_applied_and_validated(attack, reject):
    tuned = DEFAULT_AUGMENTATION_PARAMS | {"mfm": {"rho": 0.7}}
    Path("p.json").write_bytes(
        json.dumps({"params": {"one": tuned, "two": tuned}}).encode("utf-8-sig")
    )
    attack()
    assert "untuned" not in attack(params="p.json", out="tuned")
    assert read_pixels("tuned") != read_pixels("out")
    assert "tuned for one, two, not for slow" in reject(
        params="p.json", surrogates="slow", out="new"
    )
    Path("p.json").write_text('{"format": 3, "params": {}}')
    assert "needs a newer vea-dist" in reject(params="p.json", out="new")


@pytest.mark.parametrize("data", ["in", "in/*.tar", "in/val-{00..02}.tar"])
def test_foreign_shards_are_attacked_evaluated_and_verified(vea, attack, data):
    for shard, (first, count) in enumerate([(0, 4), (4, 0), (4, 2)]):
        write_tar(Path(f"in/val-{shard:02d}.tar"), create_timm_members(first, count))
    attack(data=data, size=32)
    samples = read_shards("out")
    assert [(sample["label"], sample["name"]) for sample in samples.values()] == [
        (i, f"n0/{i}.JPEG") for i in range(6)
    ]
    vea("evaluate", data="out", targets="bright", out="r.json")
    assert read_json("r.json")["targets"]["bright"]["clean_accuracy"] == 1
    assert "epsilon verified" in vea("verify", data="out")


def test_nothing_in_a_shard_is_unpickled(attack):
    write_tar(
        Path("a.tgz"),
        create_timm_members(0, 1) | {"n0_0.pyd": pickle.dumps(MaliciousPickle())},
        "w:gz",
    )
    attack(data="a.tgz", size=32)
    assert not Path("exploded").exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"n0_5.cls": b"10"}, "label 10 of n0/5.JPEG is out of range"),
        ({"n0_5.cls": b"cat"}, "n0_5.cls is not a whole number"),
        ({"n0_5.jpg": b"junk"}, "n0/5.JPEG in .*a.tar is not a readable image"),
        ({"z.cls": b"1"}, "needs one image"),
        ({"z.png": encode_image(create_image(0))}, "no .cls file: z"),
        ({"n0_0.png": encode_image(create_image(0))}, "repeats n0_0"),
        ({"../z.png": encode_image(create_image(0))}, "points outside"),
    ],
)
def test_an_invalid_last_sample_is_rejected_before_any_work(reject, members, message):
    assert re.search(
        message,
        reject(data=write_tar(Path("a.tar"), create_timm_members(0, 6) | members), size=32),
    )


def test_a_missing_shard_in_a_brace_pattern_is_an_error(reject):
    write_tar(Path("a-0.tar"), create_timm_members(0, 1))
    assert "a-1.tar does not exist" in reject(data="a-{0..1}.tar")


def test_an_unfinished_or_modified_input_is_rejected(reject, clean):
    shard = Path(shutil.copytree(clean, "copy"), "shard-000001.tar")
    content = bytearray(shard.read_bytes())
    content[content.index(b"p05.cls") + 512] = ord("9")
    shard.write_bytes(content)
    assert "checksum" in reject(data="copy")
    Path("copy/manifest.json").unlink()
    assert "unfinished" in reject(data="copy")


def test_verify_detects_a_violated_budget_and_an_unlisted_shard(vea, attack):
    attack(epsilon="8/255", limit=5)
    assert "5 images" in vea("verify", data="out")
    manifest = read_json("out/manifest.json")
    manifest["settings"]["epsilon"] = 7 / 255
    Path("out/manifest.json").write_text(json.dumps(manifest))
    assert "farther than epsilon" in vea.run_expecting_error("verify", data="out")
    write_tar(Path("out/extra.tar"), {})
    assert "extra.tar" in vea.run_expecting_error("verify", data="out")


def test_export_gives_the_stored_pixels_under_the_original_names(vea, attack, image_directory):
    attack()
    vea("export", data="out", out="pngs")
    for sample in read_shards("out").values():
        assert (np.asarray(Image.open(Path("pngs", sample["name"]))) == sample["pixels"]).all()
    assert Path("pngs/labels.csv").read_text().splitlines()[:2] == [
        "filename,label,targeted_label",
        "p00.png,0,1",
    ]
    assert "not empty" in vea.run_expecting_error("export", data="out", out=image_directory)


def test_an_exported_name_cannot_leave_the_output_directory(vea, tmp_path):
    members = {}
    for key, name in enumerate(
        ["../up.png", str(tmp_path / "root.png"), "a/../../b.png", "..\\c.png", "..", "x::y"]
    ):
        members |= {
            f"{key}.png": encode_image(create_image(0)),
            f"{key}.json": json.dumps({"name": name}).encode(),
        }
    vea("export", data=write_tar(Path("a.tar"), members), out="deep/pngs")
    written = list(tmp_path.rglob("*.png"))
    assert len(written) == 6
    assert all(path.is_relative_to(tmp_path / "deep/pngs") for path in written)
