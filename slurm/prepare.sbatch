#!/bin/bash
# Converts images to shards, in one task without a GPU.
#SBATCH --job-name=vea-prepare
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
source "$1/stage.sh"
stage --stages prepare --accelerator cpu
