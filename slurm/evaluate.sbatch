#!/bin/bash
# The evaluation, on any number of nodes, and then the stages in any further arguments.
#SBATCH --job-name=vea-evaluate
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
source "$1/stage.sh"
stage --stages evaluate "${@:4}"
