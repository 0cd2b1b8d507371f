#!/usr/bin/env bash
# sbatch slurm.sbatch job.yaml [-- train.py]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGUSR1 comes 3 minutes before the time limit, so that the ranks can save.
#SBATCH --signal=USR1@180

# One launch on each node, with all of that node's CPUs: its ranks inherit them.
# `--wait` ends the other nodes' launches if one is gone for longer than they would take to save.
srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --wait=180 \
  msctx launch --max-restarts 3 --grace 150 "$@"
status=$?

# Before 24.05, Slurm does not requeue a pre-empted job that ends within its GraceTime.
was_preempted() { scontrol show job "$SLURM_JOB_ID" | grep -q 'PreemptTime=[0-9]'; }

# 138: stopped by that warning. 75: a node was lost, and Slurm must find another. 143: stopped by SIGTERM.
if ((status == 138 || (status == 75 && ${SLURM_RESTART_COUNT:-0} < 100))) || { ((status == 143)) && was_preempted; }; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
