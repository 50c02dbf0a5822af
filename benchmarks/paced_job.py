"""DDP with 100 ms steps that mostly sleep. Each rank tells its CPU a step: paced_job.py [--traceml]"""

import contextlib
import json
import sys
import time

import torch
import torch.distributed as dist

WARM_UP, STEPS = 30, 303
marked = contextlib.nullcontext
if "--traceml" in sys.argv:
    import traceml_ai

    traceml_ai.init(mode="auto")
    marked = traceml_ai.trace_step
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(WARM_UP + STEPS, 8))):
    if step == WARM_UP:
        start = time.process_time()
    with marked(model):
        loss = model(batch).sum()
        time.sleep(0.1)
        loss.backward()
        optimizer.step()
with open(f"rank{dist.get_rank()}.json", "w") as file:
    json.dump((time.process_time() - start) / STEPS, file)
dist.destroy_process_group()
