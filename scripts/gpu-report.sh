#!/usr/bin/env bash
# The GPU tests and then the GPU benchmark, in eight minutes at most. A failed test does not cost
# the benchmark its turn.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}

if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "No GPU: torch sees no CUDA device, so no GPU test or benchmark has run."
    exit 0
fi

status=0
timeout 170 "$python" -m pytest -q -m gpu tests/optimizer/test_devices.py tests/polar || status=1
timeout $((475 - SECONDS)) "$python" -m benchmarks gpu || status=1
exit $status
