"""A DDP transformer that switches us on and off, and prints the step time of each pair of blocks."""

import itertools
import time

import torch
import torch.distributed as dist
from opentelemetry.instrumentation.pytorch import PyTorchInstrumentor

from benchmarks.contenders import providers

PAIRS, BLOCK = 100, 10

dist.init_process_group("gloo")
layer = torch.nn.TransformerEncoderLayer(192, 4, 768, batch_first=True, dropout=0)
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.TransformerEncoder(layer, 4), bucket_cap_mb=2
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
loader = torch.utils.data.DataLoader(torch.randn(6 * (BLOCK + 1), 64, 192), 6)
tracing, metering = providers()


def block(instrumented):
    if instrumented:
        # One step in eleven is traced, nine times the default rate.
        PyTorchInstrumentor().instrument(
            tracer_provider=tracing, meter_provider=metering, trace_first=1
        )
    for step, batch in enumerate(loader):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if step == 0:
            start = time.perf_counter()
    took = (time.perf_counter() - start) / BLOCK
    PyTorchInstrumentor().uninstrument()
    return took


block(True)
for order in itertools.islice(itertools.cycle([(False, True), (True, False)]), PAIRS):
    times = {instrumented: block(instrumented) for instrumented in order}
    if dist.get_rank() == 0:
        print(times[False], times[True])
dist.barrier()
dist.destroy_process_group()
