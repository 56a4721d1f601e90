"""Speed-up over the reference implementation, plain.py, which runs at its fastest batch size."""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import asdict, replace
from functools import cache
from math import floor
from statistics import median

from benchmarks.measurement import (
    AUDIT_TARGET,
    ENSEMBLES,
    STAGES,
    BenchmarkCase,
    measure_process,
    write_images,
)

TASKS = {
    **{name: f"`{name}` attack" for name in ("vea", "ens", "svre", "adaea", "smer")},
    "vea-plus": "`vea-plus` attack with {passes} passes, against the reference's `vea`",
    "tune": "tuning",
    "evaluate": "evaluation",
    "audit": "audit",
}
DEFAULT_INPUTS = ["small:2:10", "small:16:2"]
ENSEMBLE_TITLES = {"paper": "the paper's four surrogates", "small": "two tiny ViTs"}


def run_job(name: str, case: BenchmarkCase, *argv: str) -> dict:
    measured = measure_process("benchmarks.run_case", name, json.dumps(asdict(case)), *argv)
    result = json.loads(measured.output.rpartition("RESULT")[2].splitlines()[0])
    return {"megabytes": measured.megabytes, "process": measured.seconds} | result


run_cached_job = cache(run_job)


def prepare_stage_options(case: BenchmarkCase) -> dict:
    """Return the options of the stage that `case` runs. Prepare its input shards if needed."""
    models, clean = ENSEMBLES[case.ensemble], f"{case.image_directory}-shards"
    if not os.path.exists(clean):
        labels = f"{case.image_directory}/labels.csv"
        measure_command("prepare", {"source": case.image_directory, "labels": labels, "out": clean})
    common = {"data": clean, "devices": 1, "allow_chance": True}  # the weights are random
    if case.task == "evaluate":
        return common | {"clean": clean, "targets": models}
    common |= {"surrogates": models, "precision": case.precision}
    if case.task == "tune":
        return common | {"steps": case.steps, "n_calls": case.n_calls, "sample_size": case.count}
    if case.task == "audit":
        return common | {"targets": [AUDIT_TARGET], "passes": case.passes, "steps": case.pgd_steps}
    return common | case.attack_settings


def measure_command(stage: str, options: dict) -> float:
    argv = []
    for name, value in options.items():
        argv += ["--" + name.replace("_", "-"), *(value if isinstance(value, list) else [value])]
    return measure_process("vea_dist", stage, *argv).seconds


@cache
def measure_reference(case: BenchmarkCase, repetition: int) -> dict:
    """Time one process: "python" is the computation, "command" the process without warm-up."""
    # The batch size is calibrated separately with and without augmentation.
    task = "vea" if case.task in ("vea", "tune") else "ens"
    batch_size = run_cached_job("calibrate", replace(case, task=task))["batch_size"]
    result = run_job("reference", replace(case, reference_batch_size=batch_size))
    return result | {"command": result["process"] - result["warm_up"]}


def measure_vea_dist(case: BenchmarkCase, interfaces: list[str]) -> dict:
    is_stage = case.task in STAGES
    result = run_job("vea_dist", case, json.dumps(prepare_stage_options(case) if is_stage else {}))
    if "command" in interfaces:
        options = prepare_stage_options(case) | {"out": case.create_output_path()}
        result["command"] = measure_command(case.task if is_stage else "attack", options)
    return result


def measure_row(case: BenchmarkCase, baselines: list[str], options: argparse.Namespace) -> list:
    """Return the cells of one row. `baselines` are the precisions of the reference."""
    if not os.path.exists(case.image_directory):
        write_images(options.images, case.image_directory, case.count, size=224)
        run_job("write_labels", case)
    results, references = [], {baseline: [] for baseline in baselines}
    for repetition in range(options.repetitions):
        results.append(measure_vea_dist(case, options.interfaces))
        for baseline in baselines:
            reference_case = replace(case, task=case.task.removesuffix("-plus"), precision=baseline)
            references[baseline].append(measure_reference(reference_case, repetition))
    print(case, results, references, file=sys.stderr)
    speedups = [
        median(
            reference[interface] / result[interface]
            for reference, result in zip(references[baseline], results, strict=True)
        )
        for baseline in baselines
        for interface in options.interfaces
    ]
    return [
        TASKS[case.task].format(passes=case.passes),
        f"{ENSEMBLE_TITLES[case.ensemble]}, {case.count} images, {case.steps} steps",
        *(floor(speedup * 10) / 10 for speedup in speedups),
        " / ".join(f"{run[0]['megabytes'] / 1024:.1f}" for run in (references["32"], results)),
    ]


def print_row(cells: list) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", help="A directory of PNG images; by default, noise.")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument(
        "--inputs", nargs="+", default=DEFAULT_INPUTS, metavar="ENSEMBLE:IMAGES:STEPS"
    )
    parser.add_argument("--precision", default="auto", help="The precision of vea-dist.")
    parser.add_argument("--passes", type=int, help="For vea-plus; by default 1.5 times the steps.")
    parser.add_argument("--repetitions", type=int, default=1, help="Their median is reported.")
    parser.add_argument(
        "--interfaces", nargs="+", choices=["python", "command"], default=["python", "command"]
    )
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as directory:
        os.environ |= {"HF_HUB_CACHE": f"{directory}/weights", "HF_HUB_OFFLINE": "1"}
        device = run_job("describe_device", BenchmarkCase("small", directory))
        print(device["name"], end="\n\n")
        baselines = {"32": "float32"} | ({"bf16": "autocast"} if device["has_bf16"] else {})
        columns = [
            f"against {baseline}, {interface}"
            for baseline in baselines.values()
            for interface in options.interfaces
        ]
        header = ["task", "input", *columns, "peak GB, reference / vea-dist"]
        print_row(header)
        print_row(["---"] * len(header))
        for name in options.inputs:
            ensemble, count, steps = name.split(":")
            passes = options.passes or round(1.5 * int(steps))
            run_cached_job("write_weights", BenchmarkCase(ensemble, directory))
            for task in options.tasks:
                case = BenchmarkCase(
                    ensemble, directory, task, int(count), int(steps), options.precision, passes
                )
                print_row(measure_row(case, [*baselines], options))


if __name__ == "__main__":
    main()
