"""A run that `precision: auto` began in int8, on another kind of CPU."""

from functools import partial

import pytest
from support.data import get_file_versions, read_json, write_images
from support.hardware import REQUIRES_INT8
from support.models import build_vit

from vea_dist import InputError, run_experiment

pytestmark = REQUIRES_INT8


@pytest.fixture
def manifest(tmp_path):
    return tmp_path / "out/vea_mi/adversarial/manifest.json"


@pytest.fixture
def run_again(cpu_without_bf16, manifest, tmp_path):
    options = {"source": write_images(tmp_path / "images", 2), "out": tmp_path / "out"}
    options |= {"labels": "none", "steps": 1, "n_calls": 2, "stages": ["prepare", "tune", "attack"]}
    first, second, target = (build_vit(seed, embed_dim=128) for seed in range(3))
    options |= {"surrogates": {"a": first, "b": second}, "targets": {"c": target}}
    run = partial(run_experiment, **options, accelerator="cpu")
    run()
    assert read_json(manifest)["settings"]["precision"] == "int8"
    return run


def test_it_resumes_in_int8_on_a_cpu_with_bf16(run_again, cpu_without_bf16, manifest):
    manifest.unlink()
    cpu_without_bf16["avx512_bf16"] = True
    run_again()
    assert read_json(manifest)["settings"]["precision"] == "int8"


def test_it_opens_without_int8_only_if_it_is_finished(run_again, cpu_without_bf16, manifest):
    cpu_without_bf16["avx2"], versions = False, get_file_versions(manifest.parent)
    run_again()
    assert get_file_versions(manifest.parent) == versions
    with pytest.raises(InputError, match="other settings: precision"):
        run_again(precision="32")
    manifest.unlink()
    with pytest.raises(InputError, match="other settings: precision"):
        run_again()
