import gc
import os
import sys
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import settings
from support.data import write_images
from support.hosts import two_hosts  # noqa: F401
from support.models import MODELS
from support.s3 import s3, s3_server  # noqa: F401
from support.stores import store  # noqa: F401

from vea_dist import cli

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# Results are bitwise equal across processes only if their thread counts are equal.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# Subprocesses must find the `vea` of this interpreter.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def pytest_collection_finish():
    """Exclude the imported libraries from the garbage collection after each attack of a run."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # otherwise Triton's bindings report leaks at exit


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    needs_hardware = item.get_closest_marker("gpu") or item.get_closest_marker("hardware")
    if report.skipped and os.environ.get("CI") and not needs_hardware:
        report.outcome, report.longrepr = (
            "failed",
            f"Only tests for absent hardware may skip in CI: {report.longrepr}",
        )
    return report


@pytest.fixture
def cpu_without_bf16(monkeypatch):
    """Return the CPU's capabilities without bf16, as a dictionary that a test may change."""
    capabilities = dict(torch.cpu.get_capabilities(), avx512_bf16=False, amx_bf16=False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    return capabilities


class CommandRunner:
    """Runs `vea` commands in this process, with a config that defines the toy models."""

    def __init__(self, config, capfd):
        self.config, self.capfd = config, capfd

    def build_argv(self, command, *argv, **options):
        takes_models = command in ("tune", "attack", "evaluate", "run", "submit", "fetch")
        result = [command, *["--config", self.config] * takes_models]
        if takes_models and command != "fetch":
            options.setdefault("accelerator", "cpu")
        if takes_models and command not in ("fetch", "evaluate"):  # most toy models are untrained
            options.setdefault("allow_chance", True)
        for name, value in options.items():
            result += [
                "--" + name.replace("_", "-"),
                *(value if isinstance(value, list) else [value]),
            ]
        return [str(argument) for argument in [*result, *argv]]

    def __call__(self, *argv, **options):
        self.capfd.readouterr()
        code = cli.main(self.build_argv(*argv, **options))
        output = self.capfd.readouterr()
        assert code == 0, output.err
        return output.out + output.err

    def run_expecting_error(self, *argv, **options):
        """Assert exit code 2 and that `out` was not created. Return the error message."""
        out = Path(options.get("out", "."))
        existed = out.exists()
        self.capfd.readouterr()
        assert cli.main(self.build_argv(*argv, **options)) == 2
        output = self.capfd.readouterr().err
        assert output.count("vea: error:") == 1
        assert "Traceback" not in output
        assert out.exists() == existed
        return output.splitlines()[-1]


@pytest.fixture(scope="session")
def toy_config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "toys.yaml"
    path.write_text(yaml.safe_dump({"models": MODELS}))
    return path


@pytest.fixture
def vea(toy_config, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return CommandRunner(toy_config, capfd)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("dataset") / "images", 13)


@pytest.fixture(scope="session")
def clean(image_directory):
    """Return a directory with 13 labelled images in shards of 5, 5 and 3."""
    out = image_directory.parent / "clean"
    argv = [
        "--source",
        image_directory,
        "--labels",
        image_directory / "labels.csv",
        "--size",
        32,
        "--out",
        out,
    ]
    assert cli.main(["prepare", "--shard-size", "5", *map(str, argv)]) == 0
    return out
