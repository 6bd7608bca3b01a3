#!/usr/bin/env bash
# sbatch --nodes 4 egs/cluster/train.sbatch +exp=NAME output_dir=SHARED_FOLDER
# Before the time limit, the run saves and the job is queued again; it then resumes. Pre-emption does the same if the
# cluster has PreemptParameters=send_user_signal and a GraceTime that is long enough for a save.
#SBATCH --job-name=asr-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
LAUNCHER_PID_FILE=$(mktemp)
export LAUNCHER_PID_FILE
trap 'rm -f "$LAUNCHER_PID_FILE"' EXIT

# The node's number is known only inside the task.
srun --kill-on-bad-exit=0 bash -c '[ "$SLURM_NODEID" != 0 ] || echo $$ >"$LAUNCHER_PID_FILE"
  exec accelerate launch --multi_gpu --mixed_precision no --dynamo_backend no \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" \
    -m asr_train "$@"' launch "$@" &
job=$!

# The signal goes to this node's ranks, which stop the others. srun and the launcher would kill them before they saved.
interrupted=false
trap 'interrupted=true; pkill -USR1 -P "$(cat "$LAUNCHER_PID_FILE")"' USR1
status=0
wait "$job" || status=$?
if $interrupted; then
  wait "$job" || true
  scontrol requeue "$SLURM_JOB_ID"
  status=0
fi
exit "$status"
