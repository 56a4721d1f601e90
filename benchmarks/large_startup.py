"""Measure `--limit 100` on a small and a large sharded input, start-up and indexing included.

Run it from the repository's root: python -m benchmarks.large_startup [--baseline CHECKOUT]
It writes about 100 kB for each image to the temporary directory.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.large_inputs import write_model_config, write_shards
from benchmarks.measurement import Measurement, measure_process


def measure_stages(data: Path, out: Path, checkout: Path, stages: list[str]) -> list[Measurement]:
    """Run each of `stages` in its own process, with the package in `checkout`."""
    common = ["--config", write_model_config(data.parent), "--accelerator", "cpu"]
    attack = ["attack", *common, "--data", data, "--surrogates", "toy", "--method", "ens"]
    attack += ["--limit", 100, "--size", 32, "--out", out]
    evaluate = ["evaluate", *common, "--data", out, "--targets", "toy", "--out", f"{out}.json"]
    environment = {"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"}
    return [
        measure_process("vea_dist", *(evaluate if stage == "evaluate" else attack), env=environment)
        for stage in stages
    ]


def format_row(title: str, measurement: Measurement, reference: Measurement) -> str:
    cells = [
        f"{getattr(measurement, name) / unit:.1f} "
        f"({getattr(measurement, name) / getattr(reference, name):.2f})"
        for name, unit in {"seconds": 1, "cpu_seconds": 1, "read_bytes": 1e9}.items()
    ]
    return f"| {title} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs=2, default=[1_000, 100_000])
    parser.add_argument("--baseline", type=Path, help="a checkout of another version")
    arguments = parser.parse_args()
    stages, (small_count, large_count) = ["first start", "restart", "evaluate"], arguments.counts
    print("| stage | seconds (ratio) | CPU seconds | GB read |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as temporary_directory:
        root, measurements = Path(temporary_directory), []
        for name, count in {"small": small_count, "large": large_count}.items():
            write_shards(root / name, count, 500, 375)
            measurements.append(
                measure_stages(root / name, root / f"{name}-out", Path.cwd(), stages)
            )
        for stage, small, large in zip(stages, *measurements, strict=True):
            title = f"{stage}, {large_count:,} images against {small_count:,}"
            print(format_row(title, large, small), flush=True)
        if arguments.baseline:
            (old,) = measure_stages(root / "large", root / "old", arguments.baseline, stages[:1])
            title = f"first start, {large_count:,} images against the baseline"
            print(format_row(title, measurements[1][0], old))


if __name__ == "__main__":
    main()
