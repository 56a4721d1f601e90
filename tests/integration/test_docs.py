"""Runs the code blocks of the README and docs/, as they are written there."""

import csv
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import yaml
from support.data import ROOT, create_image, encode_image, read_json, write_tar
from support.models import MODELS, SURROGATES
from timm.models.vision_transformer import VisionTransformer

from vea_dist import cli
from vea_dist.options.commands import COMMANDS
from vea_dist.report import figures

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# Appended to each command that has the option, so that toy models pass and tuning is quick.
QUICK_OPTIONS = {"n_calls": 1, "sample_size": 1, "allow_chance": True}
LAUNCHERS = ("fabric", "torchrun", "srun")  # test_launchers.py and test_slurm.py run them
CONTAINER_TOOLS = ("docker", "apptainer", "enroot")  # not available to the tests
PORTED_MODEL_SOURCE = """
from torch import nn

def Ported(logits):
    return nn.Sequential(nn.AvgPool2d(299), nn.Flatten(), nn.Linear(3, logits))
"""


@dataclass
class CodeBlock:
    language: str
    text: str

    @property
    def file_name(self):
        """The file that the block shows, or None."""
        if self.language == "csv":
            return "labels.csv"
        match = re.match(r"# (\S+\.(?:yaml|py))\n", self.text)
        return match and match[1]


def parse_blocks(markdown):
    matches = re.findall(r"^```(\w*)\n(.*?)^```$", markdown, re.MULTILINE | re.DOTALL)
    fence_count = len(re.findall(r"```+|~~~+", markdown))
    assert fence_count == 2 * len(matches), "A code fence is indented, unclosed or malformed."
    assert not re.search(r"\n\n {4,}\S", re.sub(r"(?s)```.*?```", "-", markdown)), "Indented code."
    return [CodeBlock(*match) for match in matches]


def create_toy_model(architecture, pretrained=False, num_classes=1000):
    return VisionTransformer(224, 56, num_classes=num_classes, embed_dim=8, depth=1, num_heads=2)


def run_vea_command(line, expected_code=0):
    _, command, *argv = shlex.split(line.replace("s3://", ""), comments=True)
    for name, value in QUICK_OPTIONS.items():
        if name in COMMANDS[command].get_names():
            argv += [f"--{name.replace('_', '-')}", str(value)]
    if "--devices" in argv:  # worker processes would load the real models
        argv += ["--devices", "1"]
    if "--limit" in argv:
        argv += ["--limit", "2"]
    if command == "run" and re.search(r"--config (table|figure|plus)", line):
        argv += ["--stages", "prepare"]  # test_configs.py runs these grids
    assert cli.main([command, *argv]) == expected_code, line


def check_shell_line(line):
    """Run a `vea` command. Check what can be checked of a line that needs another program."""
    program, *argv = shlex.split(line, comments=True)
    if program == "vea":
        run_vea_command(line)
    elif program in LAUNCHERS:
        run_index = len(argv) - 1 - argv[::-1].index("run")
        assert cli.main([*argv[run_index:], "--print-config"]) == 0, line
    elif program == "python" and argv[0] == "-m":  # a benchmark, which takes minutes
        assert (ROOT / f"{argv[1].replace('.', '/')}.py").is_file(), line
    elif program == "bash":
        assert (ROOT / argv[0]).is_file(), line
    elif program == "pip":
        assert f"({line.partition('#')[0].strip()})" in (ROOT / ".ci/run").read_text(), line
    else:
        assert program in CONTAINER_TOOLS, f"No test runs this line: {line}"


def run_blocks(blocks):
    """Run the blocks in order, in one namespace. Fail for a block that would have no effect."""
    namespace = {}
    for block in blocks:
        if block.file_name:
            other_texts = [other.text for other in blocks if other is not block]
            assert any(block.file_name in text for text in other_texts), (
                f"No block uses {block.file_name}."
            )
        elif block.text.startswith("# .gitlab-ci.yml"):
            (line,) = yaml.safe_load(block.text)["robustness"]["script"]
            run_vea_command(line, expected_code=3)  # the toy model fails the gate
        elif block.language == "python":
            exec(block.text, namespace)
        elif block.language == "sh":
            for line in filter(None, block.text.splitlines()):
                check_shell_line(line)
        else:  # output
            assert block.language == "text", f"No test runs this block: {block.text}"
            assert not re.search(r"^(\$ )?vea |^import ", block.text, re.MULTILINE), block.text


@pytest.fixture
def docs_workspace(tmp_path, monkeypatch):
    """The files that the docs name, toy models behind timm's names, and a mock sbatch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timm, "create_model", create_toy_model)
    # Rendering would take most of the time. test_report.py covers it.
    monkeypatch.setattr(figures.Figure, "savefig", lambda *args, **kwargs: None)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for directory in ("photos", "pets/cat", "pets/dog", "weights", "bin"):
        Path(directory).mkdir(parents=True)
    files = [block for page in PAGES for block in parse_blocks(page.read_text()) if block.file_name]
    for block in files:
        assert not Path(block.file_name).exists(), f"Two blocks define {block.file_name}."
        Path(block.file_name).write_text(block.text)
    for index, row in enumerate(csv.DictReader(Path("labels.csv").read_text().splitlines())):
        create_image(index).save(f"photos/{row['filename']}")
    for index, pet in enumerate(["cat", "dog"]):
        create_image(index).save(f"pets/{pet}/{index}.jpg")
    Path("classes.txt").write_text("\n".join(["cat", "dog", *"12345678"]))
    Path("nets.py").write_text(PORTED_MODEL_SOURCE)
    first, second = (create_toy_model("", num_classes=10).state_dict() for _ in range(2))
    safetensors.torch.save_file(first, "weights/mine.safetensors")
    torch.save(second, "weights/substitute.pt")
    Path("bin/sbatch").write_text("#!/bin/sh\necho 1")
    Path("bin/sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    for index in range(64):
        jpeg = encode_image(create_image(1, index), "JPEG")
        members = {f"{index}.jpg": jpeg, f"{index}.cls": b"1"}
        write_tar(Path(f"bucket/imagenet1k-validation-{index:02d}.tar"), members)


def check_python_page_outputs():
    runs = sorted(path.parent.name for path in Path("runs/own-methods").glob("*/results.json"))
    assert [re.split("_mi|_method", name)[0] for name in runs] == [
        "attacks.py-QuantileGradient",
        "attacks.py-run_pgd",
        "ens",
    ]
    assert read_json(Path("ens.json"))["targets"]["mine"]["n"] == 2
    assert read_json(Path("adversarial/manifest.json"))["count"] == 2


@for_each_page
def test_code_blocks_run(page, docs_workspace):
    run_blocks(parse_blocks(page.read_text()))
    if page.name == "python.md":
        check_python_page_outputs()


@pytest.mark.parametrize(
    "markdown",
    [
        "```bash\nvea demo\n```",
        "```\nvea demo\n```",
        "```text\n$ vea demo\n```",
        "- Run:\n  ```sh\n  vea demo\n  ```",
        "Run:\n\n    vea demo",
        "```sh\nSEED=1 vea demo\n```",
        "```yaml\nmethod: ens\n```",
        "```yaml\n# unused.yaml\nmethod: ens\n```",
    ],
)
def test_block_that_would_not_run_fails(markdown):
    with pytest.raises(AssertionError):
        run_blocks(parse_blocks(markdown))


def test_readme_fabric_command_runs_two_processes(clean, tmp_path):
    experiment = {"models": MODELS, "surrogates": SURROGATES, "targets": ["bright"]}
    experiment |= {"data": str(clean), "method": "ens", "accelerator": "cpu", "allow_chance": True}
    experiment |= {"steps": 1, "stages": ["attack", "evaluate"]}
    (tmp_path / "experiment.yaml").write_text(yaml.safe_dump(experiment))
    (line,) = re.findall(r"^fabric .*", README.read_text(), re.MULTILINE)
    process = subprocess.run(["bash", "-c", line], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "1 of 2 processes" in process.stderr
    assert read_json(tmp_path / "runs/second/ens_mi/results.json")["targets"]["bright"]["n"] == 13


def test_ci_runs_readme_install_commands():
    commands = re.findall(r"^pip install [^#\n]*&&[^#\n]*", README.read_text(), re.MULTILINE)
    subshells = re.findall(r"^\((.*)\)$", (ROOT / ".ci/run").read_text(), re.MULTILINE)
    assert len(commands) == 2
    assert subshells == [command.strip() for command in commands]


def list_anchors(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@for_each_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        destination = page.parent / path if path else page
        assert destination.exists(), path
        assert not anchor or anchor in list_anchors(destination), f"{path}#{anchor}"


def test_readme_links_every_page():
    for page in PAGES[1:]:
        assert f"]({page.relative_to(ROOT)})" in README.read_text()
