#!/usr/bin/env bash
# GATEWAY_ENDPOINT=gateway:4317 sbatch collector-config/scale/job.sbatch train.py
# Beside the gateway, outside any job, run `torch-otel serve`. The gateway sends it every job's traces.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail
: "${GATEWAY_ENDPOINT:?names the gateway Collector}"

srun --overlap otelcol-contrib --config collector-config/scale/agent.yaml &
agents=$!
trap 'sleep 3; kill $agents || true' EXIT # the agents get a moment to pass on the last batch

export OTEL_SERVICE_NAME=$SLURM_JOB_NAME
export OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4317
export OTEL_PYTHON_TORCH_RUN_ID=slurm-$SLURM_JOB_ID # one name across requeues
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

# A task gets one CPU unless it asks, and this one is all of a node's ranks.
srun --overlap --cpus-per-task "$SLURM_CPUS_ON_NODE" \
  opentelemetry-instrument -- torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${RANKS_PER_NODE:-8}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "${hosts%%$'\n'*}:29500" "$@"
