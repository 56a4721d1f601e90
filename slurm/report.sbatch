#!/bin/bash
# The report alone, on one task.
#SBATCH --job-name=vea-report
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
source "$1/stage.sh"
stage --stages report --accelerator cpu
