#!/bin/bash
# An audit, on any number of nodes with one task for each device. It exits 3 if its gate fails.
#SBATCH --job-name=vea-audit
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
source "$1/stage.sh"
run_tasks audit
