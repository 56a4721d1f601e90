"""`vea run` over a grid, and the report on it."""

import csv
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import yaml
from support.data import create_image, get_file_versions, read_json
from support.models import MODELS, SURROGATES


@pytest.fixture
def experiment(vea, image_directory):
    settings = {
        "source": str(image_directory),
        "labels": str(image_directory / "labels.csv"),
        "size": 32,
        "surrogates": SURROGATES,
        "targets": ["bright", "one"],
        "allow_chance": True,
        "steps": 2,
        "n_calls": 2,
        "sample_size": 2,
        "grid": [{"method": ["ens", "vea"], "base": ["i", "mi"]}, {"q": [1, 5]}],
        "out": "out",
    }
    Path("experiment.yaml").write_text(yaml.safe_dump(settings))
    return "run", "--config", "experiment.yaml"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_experiment_runs_on_a_gpu(vea, experiment):
    vea(*experiment, accelerator="cuda")
    timing = read_json("out/vea_mi/adversarial/timing.json")
    assert timing["device"] == torch.cuda.get_device_name()
    vea("verify", data="out/vea_mi/adversarial")
    assert Path("out/report/index.html").exists()


def test_a_grid_runs_once_and_is_reported(vea, experiment):
    vea(*experiment)
    results = {
        path.parent.name: read_json(path) for path in sorted(Path("out").glob("*/results.json"))
    }
    assert list(results) == ["ens_i", "ens_mi", "vea_i", "vea_mi", "vea_mi_q-1", "vea_mi_q-5"]
    assert results["vea_i"]["attack_settings"]["params"] == read_json("out/params.json")["params"]
    assert results["vea_mi_q-5"]["attack_settings"]["q"] == 5
    costs = [results[name]["attack"]["cost"]["flops"] for name in ("ens_mi", "vea_mi")]
    assert costs[1] == 6 * costs[0] > 0  # as in the paper's Table 4

    with open("out/report/success-cnn.csv") as file:
        rows = list(csv.reader(file))
    assert [row[:2] for row in rows[1:4]] == [["i", "ens"], ["i", "vea"], ["mi", "ens"]]
    assert rows[1][3] == f"{100 * results['ens_i']['targets']['bright']['asr']:.1f}"
    assert rows[-1][1:4] == ["clean accuracy", "", "100.0"]
    assert {path.stem for path in Path("out/report").glob("*.png")} == {
        "transfer",
        "compute",
        "losses",
        "sweeps",
        "search",
    }

    before = get_file_versions(Path("out"), "vea_i/**/*.*") | get_file_versions(
        Path("out"), "params.json"
    )
    vea(*experiment)
    assert (
        get_file_versions(Path("out"), "vea_i/**/*.*")
        | get_file_versions(Path("out"), "params.json")
        == before
    )


def test_an_invalid_grid_or_target_is_rejected_before_any_work(vea, experiment):
    assert "Did you mean 'smer'" in vea.run_expecting_error(
        *experiment, grid="{method: [ens, smear]}", out="out"
    )
    assert "Did you mean 'method'" in vea.run_expecting_error(
        *experiment, grid="{methods: [ens]}", out="out"
    )
    assert "Unknown model" in vea.run_expecting_error(*experiment, targets="restnet18", out="out")


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_model_names_are_escaped_and_the_page_is_self_contained(vea):
    names = ["<script>", "=1+1", r"$\input{x}$_%|"]
    Path("m.yaml").write_text(
        yaml.safe_dump(
            {"models": dict.fromkeys(names, MODELS["bright"]) | {"$<b>^^$": MODELS["one"]}}
        )
    )
    Path("in").mkdir()
    create_image(3).save("in/=1+1.png")
    vea(
        "run",
        "--config",
        "m.yaml",
        source="in",
        size=32,
        surrogates="$<b>^^$",
        method="ens",
        targets=names,
        out="out",
    )

    page = ParsedPage("out/report/index.html")
    assert not page.tags & {"script", "b", "link", "iframe"}
    assert all(name in page.text for name in names)
    assert page.links
    assert all(link.startswith("data:image/png") for link in page.links)
    for path in Path("out").rglob("*.csv"):
        with path.open() as file:
            assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
    assert "'=1+1.png" in Path("out/ens_mi/results.predictions.csv").read_text()
    latex = Path("out/report/success-cnn.tex").read_text()
    assert r"\textless{}script\textgreater{}" in latex
    assert r"\$\textbackslash{}input\{x\}\$\_\%\textbar{}" in latex
    assert not re.search(r"(?<!\\)<", Path("out/report/success-cnn.md").read_text())


def test_a_file_that_is_not_a_results_file_is_rejected(vea, clean):
    assert "is not a results file" in vea.run_expecting_error(
        "report", results=clean / "manifest.json", out="out"
    )
