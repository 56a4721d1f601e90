#!/bin/bash
# The GPU tests and the benchmark, with no downloads, in 8 minutes at most.
cd "$(dirname "$0")/.."
matrix() { python -m benchmarks.matrix --interfaces python "$@"; }
export -f matrix
timeout 480 bash -e <<'SCRIPT'
workers=$(python -c "import xdist; print('-n 6')" 2>/dev/null || true)  # pytest-xdist is optional
OMP_NUM_THREADS=2 python -m pytest -q $workers --noconftest -m gpu tests/gpu
python -m benchmarks.throughput 1000
matrix --tasks vea --inputs paper:128:10 paper:12:10
matrix --tasks ens --inputs paper:128:1
SCRIPT
