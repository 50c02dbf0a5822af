"""A DDP step that does next to nothing, with a loader, on one Gloo rank: tiny_step.py bare|ours

Run as a worker: each line in is a count of steps, and each line out their CPU. The last is what the
report gives as our own cost. With `--delays` it runs alone, and prints its steps' wall times.
"""

import itertools
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import torch_otel

torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as folder:
    if is_ours := sys.argv[1] == "ours":
        torch_otel.instrument(output_dir=folder)
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    batches = iter(torch.utils.data.DataLoader(torch.ones(10**5, 8)))
    used, ends = time.process_time(), []
    for line in sys.stdin:
        for _ in range(int(line)):
            optimizer.zero_grad()
            model(next(batches)).sum().backward()
            optimizer.step()
            ends.append(time.perf_counter())
        print(-used + (used := time.process_time()), flush=True)
    if "--delays" in sys.argv:
        print(*(later - end for end, later in itertools.pairwise(ends[1000:])))
    elif is_ours:
        torch_otel.uninstrument()
        print(torch_otel.load_report(folder).to_dict()["overhead"]["seconds_per_step"])
