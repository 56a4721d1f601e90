"""The ensembles, the benchmark case, and the time and memory of a child process."""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

PAPER_SURROGATES = [
    "vit_base_patch16_224.augreg_in21k_ft_in1k",
    "deit_base_distilled_patch16_224.fb_in1k",
    "pit_b_224.in1k",
    "visformer_small.in1k",
]
STAGES = ["tune", "evaluate", "audit"]
AUDIT_TARGET = "resnet18.a1_in1k"
ENSEMBLES = {
    "small": ["vit_tiny_patch16_224.augreg_in21k_ft_in1k", "deit_tiny_patch16_224.fb_in1k"],
    "paper": PAPER_SURROGATES,
}


@dataclass(frozen=True)
class BenchmarkCase:
    """One entry of the matrix. `task` is a method or one of STAGES; `count` is the image count."""

    ensemble: str
    directory: str
    task: str = "vea"
    count: int = 1
    steps: int = 10
    precision: str = "auto"
    passes: int = 15  # of vea-plus, in an attack or an audit
    reference_batch_size: int = 1
    n_calls: int = 2

    @property
    def image_directory(self) -> str:
        return f"{self.directory}/images-{self.count}"

    def create_output_path(self) -> str:
        return f"{self.directory}/{uuid.uuid4().hex}"

    @property
    def pgd_steps(self) -> int:
        """The steps of each of an audit's two restarts: 50 for 10 steps."""
        return 5 * self.steps

    @property
    def attack_settings(self) -> dict:
        """The method, with only the iteration count that it accepts."""
        iterations = {"passes": self.passes} if self.task == "vea-plus" else {"steps": self.steps}
        return {"method": self.task} | iterations


class Measurement(NamedTuple):
    seconds: float
    megabytes: float  # the largest resident set of the process or of any child
    output: str
    cpu_seconds: float
    read_bytes: int  # by any read call, imports and the page cache included


def measure_process(module: str, *argv: object, env: dict[str, str] | None = None) -> Measurement:
    command = [sys.executable, "-m", module, *map(str, argv)]
    with tempfile.TemporaryFile("w+") as output:
        start_time, start_bytes = time.perf_counter(), _count_read_bytes()
        child = subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | (env or {})
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - start_time, status
        output.seek(0)
        output = output.read()
    if status:
        raise RuntimeError(f"{' '.join(command)} failed:\n{output}")
    cpu_seconds, read_bytes = usage.ru_utime + usage.ru_stime, _count_read_bytes() - start_bytes
    return Measurement(seconds, usage.ru_maxrss / 1024, output, cpu_seconds, read_bytes)


def _count_read_bytes() -> int:
    """Return the bytes that this process and its finished children have read."""
    return psutil.Process().io_counters().read_chars


def write_images(source: str | None, directory: str, count: int, size: int | None = None) -> None:
    """Write `count` labelled images, cycling over those in `source`, or noise if it is None."""
    files = sorted(Path(source).rglob("*.png")) if source else []
    Path(directory).mkdir()
    for index in range(count):
        path = Path(directory, f"{index:06d}.png")
        if files and size:
            Image.open(files[index % len(files)]).resize((size, size)).save(path, compress_level=1)
        elif files:
            path.symlink_to(files[index % len(files)].absolute())
        else:
            Image.fromarray(
                np.random.default_rng(index).integers(
                    256, size=(size or 299, size or 299, 3), dtype=np.uint8
                )
            ).save(path)
    Path(directory, "labels.csv").write_text(
        "".join(f"{index:06d}.png,{index % 1000}\n" for index in range(count))
    )
