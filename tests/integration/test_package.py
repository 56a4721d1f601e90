"""The built package, outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import timm
import yaml
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from support.data import ROOT, read_json

from vea_dist import __version__
from vea_dist.options import loader

PACKAGE_DIRECTORIES = {
    "vea_dist": "vea_dist",
    "configs": "vea_dist/configs",
    "slurm": "vea_dist/slurm",
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Build the wheel from the sdist, so that it lacks any file that the sdist lacks."""
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGE_DIRECTORIES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ROOT.iterdir():
        if file.is_file():
            shutil.copy(file, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    return next(source.glob("dist/*.whl"))


def test_the_wheel_contains_every_file(wheel):
    expected = {
        f"{package_path}/{file.relative_to(ROOT / directory)}"
        for directory, package_path in PACKAGE_DIRECTORIES.items()
        for file in (ROOT / directory).rglob("*.*")
        if file.suffix != ".pyc"
    }
    packed = set(zipfile.ZipFile(wheel).namelist())
    assert {name for name in packed if name.startswith("vea_dist/")} == expected
    assert "vea_dist/py.typed" in packed
    assert any(name.endswith("/licenses/LICENSE") for name in packed)


def test_the_demo_runs_from_the_wheel_on_cached_weights(wheel, tmp_path):
    """.ci/run runs the full demo. Here the wheel's own config is reduced, for speed."""
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    demo = loader.read_config("demo")
    for name in demo["surrogates"] + demo["targets"]:
        if not try_to_load_from_cache(timm.get_pretrained_cfg(name).hf_hub_id, "model.safetensors"):
            pytest.skip("needs the weights of `vea fetch --config demo`")
    config = site / "vea_dist/configs/demo.yaml"
    reduced = {"n_calls": 1, "sample_size": 1, "steps": 2, "loop": 1, "targets": demo["targets"][0]}
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | reduced))
    env = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    process = subprocess.run(["vea", "demo"], cwd=tmp_path, env=env, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    assert "warn" not in process.stderr.lower()
    assert (
        "vea on mi, epsilon 8/255, 3 images of 224x224 pixels, model-labelled\n" in process.stdout
    )
    assert Image.open(tmp_path / "vea-demo/demo.png").width > 3 * 224
    results = read_json(tmp_path / "vea-demo/vea_mi/results.json")
    assert results["attack_settings"]["steps"] == 2  # so the config was the wheel's
    (metrics,) = results["targets"].values()
    assert metrics["clean_accuracy"] == 1
    assert "accuracy falls from 100% to 0% at 8/255" in process.stdout
    assert (tmp_path / "vea-demo/audit/report/index.html").exists()
    assert max(entry["white_box_success"] for entry in results["attack"]["surrogates"].values()) > 0


@pytest.mark.parametrize("layout", ["wheel", "clone"])
def test_configs_scripts_and_version_need_no_installation(layout, request, tmp_path):
    root = ROOT
    if layout == "wheel":
        root = tmp_path
        zipfile.ZipFile(request.getfixturevalue("wheel")).extractall(root)
    script = """
from vea_dist import cli, resources
print(resources.get_resource_directory("configs") / "demo.yaml")
print(resources.get_resource_directory("slurm") / "stage.sh")
cli.main(["--version"])
"""
    # -S and -E leave only the working directory and the standard library on sys.path.
    output = subprocess.check_output([sys.executable, "-SE", "-c", script], cwd=root, text=True)
    *paths, version = output.splitlines()
    assert version == __version__
    assert [Path(path).is_file() for path in paths] == [True, True]
    assert all(Path(path).is_relative_to(root) for path in paths)
