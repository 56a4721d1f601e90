"""Backward compatibility: every release must read the files of earlier releases unmodified."""

import shutil
import sys
from pathlib import Path

import pytest
from support import models
from support.data import ROOT, get_file_versions, read_json, read_shards

from vea_dist.storage.audit_schemas import AuditResults
from vea_dist.storage.schemas import EvaluationResults

ADVERSARIAL = Path("out/vea_mi/adversarial")


@pytest.fixture(
    params=sorted((ROOT / "tests/stored").iterdir()), ids=lambda directory: directory.name
)
def stored(request, vea, monkeypatch):
    monkeypatch.setitem(sys.modules, "toys", models)  # the name in the stored experiment
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return request.param


def test_shards_and_manifests_open(vea, stored):
    assert "3 images; counts, checksums and epsilon verified" in vea("verify", data=ADVERSARIAL)
    vea("evaluate", data=ADVERSARIAL, targets="bright", out="again.json")
    assert (
        EvaluationResults.read("again.json").targets
        == EvaluationResults.read("out/vea_mi/results.json").targets
    )


def test_a_finished_run_is_reused_and_accepts_another_target(vea, stored, monkeypatch):
    # The file that defines the toy models has been edited since, which would score them again.
    settings = read_json("out/vea_mi/results.json").get("settings") or {}
    source = settings.get("models", {}).get("bright", {}).get("source")
    monkeypatch.setattr("vea_dist.pipeline.model_cache.hash_source", lambda *_: source)
    before = get_file_versions(Path("out"), "**/*.*")
    vea("run", config="experiment.yaml", allow_chance=False, stages="prepare,tune,attack,evaluate")
    assert get_file_versions(Path("out"), "**/*.*") == before
    vea("run", config="experiment.yaml", targets=["bright", "one"])
    assert list(read_json("out/vea_mi/results.json")["targets"]) == ["bright", "one"]
    assert get_file_versions(Path("out"), "*/adversarial/*.tar").items() < before.items()


def test_results_open(vea, stored):
    vea("report", results="out/vea_mi/results.json", out="report")
    row = "vea on mi,bright,3,66.7,33.3,6.1 to 79.2,0.0"
    assert row in Path("report/details.csv").read_text()


def test_parameters_open(vea, stored):
    settings = {"surrogates": ["one", "two"], "steps": 1, "precision": 32}
    models = Path("experiment.yaml").read_text().partition("source:")[0]
    Path("models.yaml").write_text(models)
    vea(
        "attack",
        config="models.yaml",
        **settings,
        data="out/clean",
        params="out/params.json",
        out="new",
    )
    assert (
        read_json("new/manifest.json")["settings"]["params"]
        == read_json("out/params.json")["params"]
    )


def test_journals_and_unfinished_shards_are_resumed(vea, stored):
    for name in (
        "out/params.json",
        ADVERSARIAL / "manifest.json",
        ADVERSARIAL / "shard-000001.tar",
    ):
        Path(name).unlink()
    finished = get_file_versions(ADVERSARIAL)
    output = vea("run", config="experiment.yaml", stages=["prepare", "tune", "attack"])
    assert "tune one" not in output
    assert read_json("out/params.json")["search"] == read_json(stored / "out/params.json")["search"]
    assert finished.items() < get_file_versions(ADVERSARIAL).items()
    assert list(read_shards(ADVERSARIAL)) == ["p0", "p1", "p2"]


def test_an_audit_opens():
    (target,) = AuditResults.read(f"{ROOT}/tests/stored/format-2/audit.json").targets.values()
    assert [(row.epsilon, row.robust_accuracy) for row in target.epsilons] == [(8 / 255, 2 / 3)]


def test_a_float32_run_resumes_in_float32_under_the_default_precision(vea, stored):
    (ADVERSARIAL / "manifest.json").unlink()
    (ADVERSARIAL / "shard-000001.tar").unlink()
    vea("run", config="experiment.yaml", precision="auto", stages=["prepare", "tune", "attack"])
    assert read_json(ADVERSARIAL / "manifest.json")["settings"]["precision"] == "32"


def test_an_earlier_method_version_is_scored_but_not_resumed(vea, stored, monkeypatch):
    monkeypatch.setattr("vea_dist.attacks.methods.vea.Vea.version", 2)
    vea("run", config="experiment.yaml", stages="evaluate", targets=["bright", "one"])
    assert list(read_json("out/vea_mi/results.json")["targets"]) == ["bright", "one"]
    assert "method_version=1 (stored)" in vea.run_expecting_error("run", config="experiment.yaml")
