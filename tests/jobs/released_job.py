"""A program that follows the docs of 0.1.0. Never change it to suit a later release."""

import asyncio
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from opentelemetry.instrumentation.pytorch import PyTorchInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider

import torch_otel

torch_otel.instrument(
    trace_first=50,
    trace_every=10,
    trace_ranks=8,
    stall_timeout=1,
    device_timing_every=3,
    run_id="released",
    output_dir=os.environ["OTEL_PYTHON_TORCH_OUTPUT_DIR"],
    output_limit=16,
    tap="auto",
    stack_sample_rate=4,
    peak_flops=1e12,
    progress_every=3,
)
dist.init_process_group("gloo")
rank, pair = dist.get_rank(), dist.new_group([0, 1])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


@torch_otel.wait_counter("tokenize")
async def tokenize():
    time.sleep(0.06 if rank else 0.01)


torch_otel.set_step(48_000)
for batch in torch.utils.data.DataLoader(torch.ones(48, 4), 2):
    with torch_otel.step():
        asyncio.run(tokenize())
        with torch_otel.wait_counter("model"):
            model(batch).sum().backward()
        optimizer.step()
        torch_otel.add_items(tokens=4096, samples=2, flops=1e6)
checkpoint.save(model.state_dict(), checkpoint_id="checkpoint")
dist.broadcast(batch, 0, pair)
(dist.recv if rank else dist.send)(batch, 1 - rank)
folder = Path(os.environ["OTEL_PYTHON_TORCH_OUTPUT_DIR"], "released")
while rank == 1 and not any("in barrier" in each.read_text() for each in folder.glob("rank0.*")):
    time.sleep(0.1)  # until rank 0 has stalled
dist.barrier()

data = torch_otel.ddp_logging_data(model)
assert data.bucket_sizes == [20]
assert data.backward_comm_time >= 0
assert torch_otel.flush(timeout=10)
torch_otel.uninstrument()

instrumentor = PyTorchInstrumentor()
instrumentor.instrument(tracer_provider=TracerProvider(), meter_provider=MeterProvider())
instrumentor.uninstrument()
dist.destroy_process_group()
