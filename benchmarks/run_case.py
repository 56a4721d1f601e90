"""Runs one job of matrix.py in a separate process, and prints its measurement as JSON."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

from benchmarks import baseline_stages
from benchmarks.baseline_stages import DEVICE, measure_seconds
from benchmarks.measurement import AUDIT_TARGET, ENSEMBLES, STAGES, BenchmarkCase

WARM_UP_IMAGE_COUNT = 128 if DEVICE.type == "cuda" else 1  # for one step of ens
CPU_FEATURES = ("avx2", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_bf16")


def measure_reference(case: BenchmarkCase) -> dict:
    """Run from files to files. "python" times an attack on tensors only, but a whole stage."""
    if case.task == "tune":
        import_module("skopt")
    if case.task in STAGES:
        seconds = [
            measure_seconds(lambda: _run_reference_stage(case)) for _ in _get_repetitions(case)
        ]
        return {"python": min(seconds), "warm_up": sum(seconds[1:])}
    models = baseline_stages.load_models(ENSEMBLES[case.ensemble])
    images, labels = baseline_stages.read_images(Path(case.image_directory))
    adversarial = []

    def attack(count: int, method: str, steps: int) -> None:
        batch = images[:count], labels[:count]
        adversarial.append(
            baseline_stages.attack(models, *batch, method, case.reference_batch_size, steps=steps)
        )

    warm_up = measure_seconds(lambda: attack(WARM_UP_IMAGE_COUNT, "ens", 1))
    seconds = measure_seconds(lambda: attack(case.count, case.task, case.steps))
    baseline_stages.write_images(adversarial[-1], Path(case.create_output_path()))
    return {"python": seconds, "warm_up": warm_up}


def _get_repetitions(case: BenchmarkCase) -> range:
    """A short stage reports its faster repetition. The command's time includes only the first."""
    return range(2 if case.task == "evaluate" else 1)


def _run_reference_stage(case: BenchmarkCase) -> None:
    models = baseline_stages.load_models(ENSEMBLES[case.ensemble])
    batch_size = case.reference_batch_size
    images, labels = baseline_stages.read_images(Path(case.image_directory))
    if case.task == "tune":
        baseline_stages.tune(models, images, labels, batch_size, case.steps, case.n_calls)
    elif case.task == "audit":
        (target,) = baseline_stages.load_models([AUDIT_TARGET])
        baseline_stages.run_audit(
            models, target, images, labels, batch_size, case.passes, 2 * case.pgd_steps
        )
    else:
        adversarial, _ = baseline_stages.read_images(Path(case.image_directory))
        for split in (images, adversarial):
            baseline_stages.compute_accuracy(models, split, labels, batch_size)


def measure_vea_dist(case: BenchmarkCase, options: str) -> dict:
    if case.task in STAGES:
        return {"python": _measure_vea_dist_stage(case, json.loads(options))}
    from vea_dist import Attack, load_model

    models = [load_model(name).to(DEVICE) for name in ENSEMBLES[case.ensemble]]
    images, labels = baseline_stages.read_images(Path(case.image_directory))
    common = {"precision": case.precision, "device": DEVICE}
    Attack(models, method="ens", steps=1, **common)(
        images[:WARM_UP_IMAGE_COUNT], labels[:WARM_UP_IMAGE_COUNT]
    )
    # Building the surrogates' variants is included in the timing.
    seconds = measure_seconds(
        lambda: Attack(models, **case.attack_settings, **common)(images, labels)
    )
    return {"python": seconds}


def _measure_vea_dist_stage(case: BenchmarkCase, options: dict) -> float:
    from vea_dist.commands.dispatch import run_command
    from vea_dist.options.commands import COMMANDS

    import_module(f"vea_dist.commands.{case.task}")  # imports are excluded from the timing
    import_module("webdataset")

    def run() -> None:
        run_command(case.task, COMMANDS[case.task](**options, out=case.create_output_path()))

    return min(measure_seconds(run) for _ in _get_repetitions(case))


def calibrate_batch_size(case: BenchmarkCase) -> dict:
    if case.count == 1:
        return {"batch_size": 1}
    models = baseline_stages.load_models(ENSEMBLES[case.ensemble])
    return {"batch_size": baseline_stages.find_fastest_batch_size(models, case.count, case.task)}


def write_random_weights(case: BenchmarkCase) -> dict:
    """Write random weights to timm's cache, so that loading costs what it does for users."""
    for name in [*ENSEMBLES[case.ensemble], AUDIT_TARGET]:
        torch.manual_seed(len(name))
        repository = Path(os.environ["HF_HUB_CACHE"], f"models--timm--{name}")
        for directory in ("refs", "snapshots/random"):
            (repository / directory).mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text("random")
        save_file(
            timm.create_model(name).state_dict(), repository / "snapshots/random/model.safetensors"
        )
    return {}


def write_labels(case: BenchmarkCase) -> dict:
    """Label the images with the predictions of the audit's target, so that they are attacked."""
    directory, (target,) = Path(case.image_directory), baseline_stages.load_models([AUDIT_TARGET])
    classes = baseline_stages.predict_classes(
        target, baseline_stages.read_images(directory)[0], 8
    ).tolist()
    rows = zip(sorted(directory.glob("*.png")), classes, strict=True)
    (directory / "labels.csv").write_text("".join(f"{path.name},{label}\n" for path, label in rows))
    return {}


def describe_device(case: BenchmarkCase) -> dict:
    from vea_dist.runtime.policy import ExecutionPolicy

    has_bf16 = ExecutionPolicy.from_device(DEVICE).precision == "bf16"
    if DEVICE.type == "cuda":
        return {"name": torch.cuda.get_device_name(), "has_bf16": has_bf16}
    cpu = torch.cpu.get_capabilities()
    features = " ".join(name for name in CPU_FEATURES if cpu.get(name))
    name = f"{cpu.get('cpu_name')}, {torch.get_num_threads()} threads, {features}"
    return {"name": name, "has_bf16": has_bf16}


if __name__ == "__main__":
    jobs = {
        "reference": measure_reference,
        "vea_dist": measure_vea_dist,
        "calibrate": calibrate_batch_size,
        "write_weights": write_random_weights,
        "write_labels": write_labels,
        "describe_device": describe_device,
    }
    name, fields, *argv = sys.argv[1:]
    case = BenchmarkCase(**json.loads(fields))
    is_autocast = name in ("reference", "calibrate") and case.precision == "bf16"
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_autocast):
        result = jobs[name](case, *argv)
    if DEVICE.type == "cuda":
        result["megabytes"] = torch.cuda.max_memory_allocated() / 2**20
    print("\nRESULT", json.dumps(result))
