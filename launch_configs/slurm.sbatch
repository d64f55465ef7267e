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
# A run that SIGUSR1 has stopped leaves this file. srun's status would not tell: it may be that of a task it has killed.
export ACCEL_TRAIN_REQUEUE_MARKER=$PWD/.requeue-$SLURM_JOB_ID
rm -f "$ACCEL_TRAIN_REQUEUE_MARKER"
trap : TERM USR1 # this shell outlives the processes, to learn how they ended

# One task per GPU and no launcher: Accelerate reads each process's place from these variables.
srun --kill-on-bad-exit=1 bash -c '
  export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS GROUP_RANK=$SLURM_NODEID
  export LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_NNODES))
  exec python train.py "$@"' train "$@"
status=$?

# A failure, or scancel's SIGTERM, must not queue the job again; after a pre-emption SLURM does that itself.
# 138 without the file is SIGUSR1 before the run had begun.
if [ -e "$ACCEL_TRAIN_REQUEUE_MARKER" ] || [ "$status" -eq 138 ]; then
  rm -f "$ACCEL_TRAIN_REQUEUE_MARKER"
  # One element of an array has the whole array's id.
  scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit "$status"
