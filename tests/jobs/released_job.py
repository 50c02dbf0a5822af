"""A program written for the first release. Never change it to suit a later one."""

import asyncio
import os
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from opentelemetry.instrumentation.pytorch import PyTorchInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
from scenarios import tell

import torch_otel
from torch_otel import environment_variables
from torch_otel.ddp_data import DDPLoggingData, ddp_logging_data
from torch_otel.wait_counters import wait_counter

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
        with wait_counter("model"):
            model(batch).sum().backward()
        optimizer.step()
        torch_otel.add_items(tokens=4096, samples=2)
checkpoint.save(model.state_dict(), checkpoint_id="checkpoint")
dist.broadcast(batch, 0, pair)
(dist.recv if rank else dist.send)(batch, 1 - rank)
time.sleep(3 * rank)  # rank 0 stalls
dist.barrier()

data = torch_otel.ddp_logging_data(model)
assert isinstance(data, torch_otel.DDPLoggingData | DDPLoggingData)
assert data.bucket_sizes == ddp_logging_data(model).bucket_sizes == [20]
assert torch_otel.flush(timeout=10)
torch_otel.uninstrument()

instrumentor = PyTorchInstrumentor()
instrumentor.instrument(tracer_provider=TracerProvider(), meter_provider=MeterProvider())
assert instrumentor.is_instrumented_by_opentelemetry
instrumentor.uninstrument()
dist.destroy_process_group()
tell("names", [
    *(f"export {name}" for name in torch_otel.__all__),
    *(f"DDP field {name}" for name in data._fields),
    *(f"variable {name}" for name in vars(environment_variables) if name.startswith("OTEL_")),
])  # fmt: skip
