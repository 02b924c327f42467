#!/usr/bin/env bash
# From the checkout, with its environment active:
#   sbatch launch/slurm.sh --config cait_s24.yaml --out /shared/runs/cait
# A job that is pre-empted is requeued and resumes. After its time limit, submit the same command again.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
set -euo pipefail

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export FIRST_NODE LAUNCH_CONFIG=${LAUNCH_CONFIG:-launch/ddp.yaml}

# srun does not inherit --cpus-per-task in every Slurm. Single quotes, so that each node fills in its own rank.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c 'exec accelerate launch --config_file "$LAUNCH_CONFIG" \
    --num_machines "$SLURM_NNODES" --machine_rank "$SLURM_NODEID" --same_network --rdzv_backend static \
    --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$FIRST_NODE" --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
    train.py --resume "$@"' bash "$@"
