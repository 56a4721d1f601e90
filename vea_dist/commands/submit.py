"""`vea submit`: an experiment as a chain of SLURM jobs."""

import logging
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vea_dist.errors import InputError, format_suggestion
from vea_dist.options.commands import AuditOptions, RunOptions, SubmitAuditOptions, SubmitOptions
from vea_dist.options.experiment import ExperimentPlan, derive_options
from vea_dist.options.groups import SlurmOptions
from vea_dist.options.loader import format_yaml
from vea_dist.pipeline.model_cache import ModelCache
from vea_dist.progress import output_logger
from vea_dist.resources import get_resource_directory

JOB_NAMES = ("prepare", "tune", "attack", "evaluate", "report", "audit")
_JOB_ID = re.compile(
    r"^\s*(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", re.MULTILINE
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlurmJob:
    stage: str
    flags: list[str]
    script_arguments: list[str]  # after the config's path
    can_add_gpu: bool

    def build_command(
        self, config_path: str, previous_job_id: str | None, *default_flags: str
    ) -> list[str]:
        """User values are passed as arguments, and never written into a script."""
        scripts = get_resource_directory("slurm")
        dependency = [f"--dependency=afterok:{previous_job_id}"] if previous_job_id else []
        script = [str(scripts / f"{self.stage}.sbatch"), str(scripts), sys.executable, config_path]
        return ["sbatch", *default_flags, *dependency, *self.flags, *script, *self.script_arguments]


def submit(options: SubmitOptions | SubmitAuditOptions) -> dict[str, str]:
    """Submit one job for each stage, each after the previous one. Return the job ids by stage."""
    if options.gpus and options.devices not in (None, options.gpus):
        raise InputError(f"devices is {options.devices}, but each node gets {options.gpus} GPUs.")
    # Each job derives its devices from its allocation.
    overrides: dict[str, Any] = {"devices": None, "accelerator": "cuda" if options.gpus else "cpu"}
    per_node = [f"--ntasks-per-node={options.gpus or options.devices or 1}"]
    per_node += [f"--gres=gpu:{options.gpus}"] if options.gpus else []
    experiment: AuditOptions | RunOptions
    if isinstance(options, SubmitAuditOptions):
        experiment = derive_options(AuditOptions, options, **overrides)
        surrogates, arguments = options.surrogates, {}
        allocations = {"audit": [f"--nodes={options.nodes}", *per_node]}
    else:
        experiment = derive_options(RunOptions, options, **overrides, only=None)
        plan = ExperimentPlan.from_options(experiment)
        surrogates, arguments = plan.surrogates, {"evaluate": {"report"} & set(options.stages)}
        allocations = _plan_allocations(options, plan, per_node)
    log_directory = Path(options.logs).absolute()
    jobs = [
        _create_job(stage, allocation, [*arguments.get(stage, ())], options, log_directory)
        for stage, allocation in allocations.items()
    ]
    ModelCache(options).validate([*surrogates, *options.targets])
    if options.dry_run:
        _print_jobs(jobs, str(log_directory / "experiment-XXXXXXXX.yaml"))
        return {}

    log_directory.mkdir(parents=True, exist_ok=True)
    # mkstemp makes the file private, since the options may hold secrets.
    descriptor, config_path = tempfile.mkstemp(".yaml", "experiment-", log_directory)
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(format_yaml(experiment))

    job_ids: dict[str, str] = {}
    try:
        for job in jobs:
            previous_job_id = next(reversed(job_ids.values()), None)
            job_ids[job.stage] = _submit_job(job, config_path, previous_job_id)
            output_logger.info("%s: job %s", job.stage, job_ids[job.stage])
    except (InputError, KeyboardInterrupt):
        if job_ids:  # a partial chain would use the allocation and give no result
            subprocess.run(["scancel", *job_ids.values()], check=False)
        os.remove(config_path)
        raise
    return job_ids


def _plan_allocations(
    options: SubmitOptions, plan: ExperimentPlan, per_node: list[str]
) -> dict[str, list[str]]:
    """Return the sbatch flags of each job, by stage."""
    single_task = ["--nodes=1", "--ntasks-per-node=1"]
    allocations: dict[str, list[str]] = {}
    if plan.prepare:
        allocations["prepare"] = single_task
    if plan.tune:
        allocations["tune"] = ["--nodes=1", f"--array=0-{plan.max_tuned_surrogates - 1}", *per_node]
    allocations["attack"] = allocations["evaluate"] = [f"--nodes={options.nodes}", *per_node]
    if "evaluate" not in options.stages:  # otherwise the evaluation job writes the report
        allocations["report"] = single_task
    if allocations.keys().isdisjoint(options.stages):
        raise InputError(f"This experiment has no work in the stages {options.stages}.")
    return {name: flags for name, flags in allocations.items() if name in options.stages}


def _create_job(
    stage: str,
    allocation: list[str],
    script_arguments: list[str],
    options: SlurmOptions,
    log_directory: Path,
) -> SlurmJob:
    named = {"partition": options.partition, "account": options.account, "time": options.time}
    stage_flags = _select_sbatch_flags(options.sbatch, stage)
    flags = [  # sbatch uses the last value of a flag
        "--parsable",
        "--kill-on-invalid-dep=yes",
        f"--cpus-per-task={options.cpus}",
        f"--output={str(log_directory).replace('%', '%%')}/{stage}-%j.log",
        *(f"--{name}={value}" for name, value in named.items() if value),
        *allocation,
        *_select_sbatch_flags(options.sbatch, None),
        *stage_flags,
    ]
    has_gpu_flag = any(flag.startswith(("--gres=", "--gpus")) for flag in flags)
    has_own_partition = any(flag.startswith("--partition") for flag in stage_flags)
    can_add_gpu = options.gpus > 0 and not has_gpu_flag and not has_own_partition
    return SlurmJob(stage, flags, script_arguments, can_add_gpu)


def _select_sbatch_flags(entries: list[str], stage: str | None) -> list[str]:
    """Return the flags of the entries with the prefix `stage:`, or with none if it is None."""
    flags = []
    for entry in entries:
        match = re.fullmatch(r"(\w+):(.+)", entry, re.DOTALL)
        job_name, flag = match.groups() if match else (None, entry)
        if job_name and job_name not in JOB_NAMES:
            raise InputError(
                f"sbatch: {job_name!r} in {entry!r} is not one of {', '.join(JOB_NAMES)}."
                f"{format_suggestion(job_name, JOB_NAMES)}"
            )
        if job_name == stage:
            flags.append(f"--{flag.lstrip('-')}")
    return flags


def _print_jobs(jobs: list[SlurmJob], config_path: str) -> None:
    scripts, previous_job_id = get_resource_directory("slurm"), None
    for job in jobs:
        command = shlex.join(job.build_command(config_path, previous_job_id))
        script = (scripts / f"{job.stage}.sbatch").read_text(encoding="utf-8")
        output_logger.info("==> %s <==\n%s\n\n%s", job.stage, command, script)
        previous_job_id = f"{job.stage.upper()}_JOB_ID"
    output_logger.info("==> stage.sh <==\n%s", (scripts / "stage.sh").read_text(encoding="utf-8"))


def _submit_job(job: SlurmJob, config_path: str, previous_job_id: str | None) -> str:
    """Submit one job, and return its id."""
    process = _run_sbatch(job.build_command(config_path, previous_job_id))
    if process.returncode and job.can_add_gpu:  # many GPU partitions reject a job without a GPU
        process = _run_sbatch(job.build_command(config_path, previous_job_id, "--gres=gpu:1"))
        if not process.returncode:
            logger.warning(
                "SLURM rejected the %s job without a GPU, so it requests one that it does not use. "
                "To avoid that, add --sbatch %s:partition=CPU_PARTITION.",
                *(job.stage, job.stage),
            )
    if process.returncode:
        raise InputError(f"SLURM rejected the {job.stage} job: {process.stderr or process.stdout}")
    if not (job_ids := _JOB_ID.findall(process.stdout)):  # other lines are the site's banners
        raise InputError(
            f"sbatch printed no id for the {job.stage} job: {process.stdout!r}. "
            "If squeue lists the job, cancel it."
        )
    return job_ids[-1]


def _run_sbatch(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, errors="replace", check=False)
    except FileNotFoundError as error:
        raise InputError("sbatch is not on the PATH. Submit from a login node.") from error
