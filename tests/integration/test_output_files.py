"""`vea report`, `vea demo` and `vea export` replace only the files that they wrote."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.data import create_image, encode_image, write_tar

from vea_dist import InputError
from vea_dist.commands import demo, report
from vea_dist.report.output_files import check_report_directory
from vea_dist.storage.ownership import OwnedFiles

STORED = Path(__file__).parents[1] / "stored"
RESULTS = STORED / "format-1/out/vea_mi/results.json"


def list_visible_files(directory):
    return sorted(path.name for path in Path(directory).glob("[!.]*"))


@pytest.mark.parametrize("name", ["index.html", "details.csv", "losses.png"])
def test_a_report_overwrites_no_user_file(vea, name):
    Path("out").mkdir()
    Path("out", name).write_text("user content")
    assert f"out/{name}" in vea.run_expecting_error("report", results=RESULTS, out="out")
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {name: "user content"}
    with pytest.raises(InputError, match=name):
        check_report_directory("out")


@pytest.mark.parametrize("recorded", [True, False])
def test_a_report_removes_its_stale_files_only(vea, monkeypatch, recorded):
    vea("report", results=RESULTS, out="out")
    if not recorded:
        next(Path("out").glob(".vea-report-*.json")).unlink()
        shutil.copy(STORED / "format-1/report.html", "out/index.html")
        for path in (Path("out/details.md"), Path("out/details.tex")):  # version 0.1.0's header
            path.write_text(path.read_text().replace("ASR on correct", "success on correct"))
    check_report_directory("out")
    assert "losses.png" in list_visible_files("out")
    Path("out/notes.md").write_text("user content")
    Path("out/sweeps.png").write_text("user content")
    monkeypatch.setattr(report, "render_figures", lambda runs: [])
    vea("report", results=RESULTS, out="out")
    vea("report", results=RESULTS, out="fresh")
    assert list_visible_files("out") == sorted(
        [*list_visible_files("fresh"), "notes.md", "sweeps.png"]
    )
    Path("out/details.md").write_text("edited")
    assert "details.md" in vea.run_expecting_error("report", results=RESULTS, out="out")


def test_concurrent_writers_of_one_directory_all_succeed(tmp_path):
    output = OwnedFiles(str(tmp_path), "report", ["a", "b"], lambda files: [])
    versions = [{"a": bytes([index]), f"only-{index}": b""} for index in range(24)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(output.replace, versions))
    output.replace({"b": b"last"})
    assert list_visible_files(tmp_path) == ["b"]


def test_the_demo_replaces_only_its_own_gallery(vea, monkeypatch):
    gallery, demo_image = Path("out/vea_mi/results.gallery.png"), Path("out/demo.png")
    gallery.parent.mkdir(parents=True)
    gallery.write_text("old")
    monkeypatch.setattr(demo, "run_command", lambda *_: gallery.write_text("new"))
    demo_image.write_text("user content")
    assert "out/demo.png" in vea.run_expecting_error("demo", out="out")
    assert (demo_image.read_text(), gallery.read_text()) == ("user content", "old")
    demo_image.write_text("old")
    vea("demo", out="out")
    assert demo_image.read_text() == "new"


def test_export_keeps_stored_pixels_and_edited_labels(vea):
    originals = {
        "a": create_image(1, size=40),
        "b": create_image(2, size=300).crop((0, 0, 300, 17)),
    }
    members = {}
    for key, image in originals.items():
        members |= {f"{key}.bmp": encode_image(image, "BMP"), f"{key}.cls": b"1"}
    shard = write_tar(Path("a.tar"), members)
    for _ in range(2):
        vea("export", data=shard, out="out")
    for key, image in originals.items():
        assert np.array_equal(Image.open(f"out/{key}.png"), image)
    Path("out/labels.csv").write_text("edited")
    assert "out/labels.csv" in vea.run_expecting_error("export", data=shard, out="out")
    assert Path("out/labels.csv").read_text() == "edited"
