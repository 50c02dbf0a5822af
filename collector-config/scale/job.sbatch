#!/usr/bin/env bash
# GATEWAY_ENDPOINT=gateway:4317 sbatch collector-config/scale/job.sbatch train.py
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
set -euo pipefail
: "${GATEWAY_ENDPOINT:?names the gateway Collector}"

srun --overlap --gres=none otelcol-contrib --config collector-config/scale/agent.yaml &
agents=$!
trap 'sleep 3; kill $agents' EXIT # the agents get a moment to pass on the last batch

export OTEL_SERVICE_NAME=$SLURM_JOB_NAME
export OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4317
export OTEL_PYTHON_TORCH_RUN_ID=slurm-$SLURM_JOB_ID # one name across requeues
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

srun --overlap opentelemetry-instrument -- torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "${hosts%%$'\n'*}:29500" "$@"
