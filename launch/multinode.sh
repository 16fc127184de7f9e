#!/usr/bin/env bash
# Train on several machines. Run the same line on each, with --out on a shared file system:
#
#   NODES=4 RENDEZVOUS=first-node:29400 launch/multinode.sh CONFIG.yaml --out /shared/run
#
# NODES may be a range such as 2:4, and the job then goes on as nodes leave and join. After a
# failure all ranks restart from the newest checkpoint, up to MAX_RESTARTS (3) times. JOB_ID keeps
# apart jobs that share a rendezvous, and NODE_ADDRESS is where the others reach this node if not
# at its host name. RANKS and COMMAND are as for torchrun.sh.
set -euo pipefail
: "${NODES:?set it to the number of machines}"
: "${RENDEZVOUS:?set it to HOST:PORT of one of the machines}"
# shellcheck source=launch/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"

exec "$PYTHON" -m torch.distributed.run \
    --nnodes "$NODES" --nproc-per-node "$RANKS" --max-restarts "${MAX_RESTARTS:-3}" \
    --rdzv-backend c10d --rdzv-endpoint "$RENDEZVOUS" --rdzv-id "${JOB_ID:-muon-dist}" \
    ${NODE_ADDRESS:+--local-addr "$NODE_ADDRESS"} \
    -m -- muon_dist "${COMMAND:-train}" "$@"
