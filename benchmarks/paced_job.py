"""DDP with 100 ms steps that mostly sleep: paced_job.py [--traceml]

Rank 0 leaves a file as the steps to be measured begin, and another as they end.
"""

import contextlib
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

WARM_UP, STEPS = 600, 404  # in our first minute, metrics and stack samples come quicker
MARKS = {WARM_UP: "began", WARM_UP + STEPS: "ended"}

if __name__ == "__main__":
    marked = contextlib.nullcontext
    if "--traceml" in sys.argv:
        import traceml_ai

        traceml_ai.init(mode="auto")
        marked = traceml_ai.trace_step
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(WARM_UP + STEPS + 10, 8))):
        if step in MARKS and dist.get_rank() == 0:
            Path(MARKS[step]).touch()
        with marked(model):
            loss = model(batch).sum()
            time.sleep(0.1)
            loss.backward()
            optimizer.step()
    dist.destroy_process_group()
