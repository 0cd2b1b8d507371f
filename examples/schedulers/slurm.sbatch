#!/usr/bin/env bash
# sbatch slurm.sbatch job.yaml -- train.py
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive

# One launch on each node, with all of that node's CPUs: its ranks inherit them.
srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=1 msctx launch "$@"
