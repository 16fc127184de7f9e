# shellcheck shell=bash
# Sourced by the launch scripts: which Python to run, and how many ranks this machine gets.

checkout=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
if [[ -z ${PYTHON:-} ]]; then
    if [[ -z ${VIRTUAL_ENV:-} && -x $checkout/.venv/bin/python ]]; then
        PYTHON=$checkout/.venv/bin/python
    else
        PYTHON=python3
    fi
fi

if [[ -z ${RANKS:-} ]]; then
    gpus=$("$PYTHON" -c 'import torch; print(torch.cuda.device_count())')
    RANKS=$((gpus > 0 ? gpus : 2))
fi

# Share the cores out. More than a few threads for each rank only get in each other's way.
threads=$(($(nproc) / RANKS))
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((threads < 1 ? 1 : threads > 4 ? 4 : threads))}

# After SIGTERM, torchrun would kill the ranks in 30 s, which is short for a large checkpoint.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-120}
