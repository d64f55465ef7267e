#!/bin/bash
# A job that saves before its time limit or a pre-emption, and queues itself again until the run is finished:
#   sbatch launch_configs/slurm.sbatch radiance --task.data /data/scene --out /shared/runs/scene
# Keep --fresh and {time} out of the arguments: each start runs the same command.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the limit, to the training processes themselves: a launcher would give them only seconds.
#SBATCH --signal=USR1@300

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
trap : TERM USR1 # this shell outlives the processes, to learn how they ended

# One task per GPU and no launcher: Accelerate reads each process's place from these variables.
srun --kill-on-bad-exit=1 bash -c '
  export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS GROUP_RANK=$SLURM_NODEID
  export LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_NNODES))
  exec python train.py "$@"' train "$@"
status=$?

# 138 is "stopped by SIGUSR1, and saved". A failure, or scancel's SIGTERM, must not queue the job again;
# after a pre-emption SLURM does that itself.
if [ "$status" -eq 138 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
