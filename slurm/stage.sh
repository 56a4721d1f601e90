# Sourced by each job script, whose arguments are this directory, a Python executable and a config.
# `stage OPTION...` runs `vea run` on every task, and requeues the job just before its time limit.
set -euo pipefail
python=$2
config=$3

requeue() {
    if ((${SLURM_RESTART_COUNT:-0} >= ${VEA_MAX_REQUEUES:-100})); then
        echo "vea: error: out of time again, after ${SLURM_RESTART_COUNT:-0} requeues." >&2
        exit 1
    fi
    echo "Time is nearly up. Requeueing; finished work is kept." >&2
    # The job id of an array's last task is the array's, which would requeue every task.
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
    wait
    exit 1
}

stage() {
    run_tasks run "$@"
}

run_tasks() {
    trap requeue USR1
    # In the background, because bash runs no trap while it waits for a foreground command.
    srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
        "$python" -m vea_dist "$1" --config "$config" "${@:2}" &
    wait $!
}
