#!/usr/bin/env bash
# Train under Slurm. Submit from the checkout, adding your partition, account and time:
#
#   sbatch --nodes 4 launch/slurm.sbatch CONFIG.yaml --out /shared/run
#
# Five minutes before the time limit the ranks get SIGTERM and write a checkpoint. A job that is
# requeued or submitted again resumes from it.
#SBATCH --job-name=muon-dist
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=TERM@300
#SBATCH --open-mode=append
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NODES=$SLURM_JOB_NUM_NODES JOB_ID=$SLURM_JOB_ID
export RENDEZVOUS=${RENDEZVOUS:-${hosts%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))}

# Slurm runs a copy of this file from its spool, so the checkout is found by where it was submitted.
exec srun --cpus-per-task="$SLURM_CPUS_ON_NODE" "$SLURM_SUBMIT_DIR/launch/multinode.sh" "$@"
