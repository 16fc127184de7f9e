#!/usr/bin/env bash
# Train on this machine, with one rank for each GPU or else two CPU ranks.
#
#   launch/torchrun.sh [CONFIG.yaml] [--any.key VALUE ...]
#
# RANKS overrides the number of ranks, MAX_RESTARTS (0) allows restarts after a worker fails, and
# COMMAND (train) names another muon-dist command, such as check or compare.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"

# Not --standalone, which needs the machine's host name to resolve.
exec "$PYTHON" -m torch.distributed.run \
    --nnodes 1 --nproc-per-node "$RANKS" --max-restarts "${MAX_RESTARTS:-0}" \
    --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --rdzv-conf is_host=1 --local-addr 127.0.0.1 \
    -m -- muon_dist "${COMMAND:-train}" "$@"
