#!/usr/bin/env bash
# Train under ZeRO with DeepSpeed's own launcher, on this machine or on those of a hostfile:
#
#   [HOSTFILE=hosts] launch/deepspeed.sh [CONFIG.yaml] [--zero_stage 3] [--any.key VALUE ...]
#
# MASTER_PORT (29500) is rank 0's port, and RANKS is as for torchrun.sh. This launcher does not
# restart failed workers: for that, pass --engine deepspeed to torchrun.sh or multinode.sh.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$(realpath "$0")")/common.sh"

if [[ -n ${HOSTFILE:-} ]]; then
    [[ -f $HOSTFILE ]] || { echo "$HOSTFILE: no such hostfile" >&2 && exit 1; }
    machines=(--hostfile "$HOSTFILE")
else
    machines=(--hostfile /dev/null --num_accelerators "$RANKS")
fi

exec "$PYTHON" -m deepspeed.launcher.runner "${machines[@]}" \
    --master_port "${MASTER_PORT:-29500}" --no_local_rank \
    --module muon_dist train "$@" --engine deepspeed
