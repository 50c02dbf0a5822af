"""A job to profile: profiled_job.py even|heavy|profiles_itself|compiled|hangs STEPS

It also ends once a file `stop` is there. With `heavy`, rank 1 sorts far more than rank 0 does.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from scenarios import tell
from torch import nn

KIND, STEPS = sys.argv[1], int(sys.argv[2])


class Ranker(nn.Module):
    def forward(self, x):
        scores.sort()
        return nn.functional.dropout(x)


dist.init_process_group("gloo")
torch.manual_seed(rank := dist.get_rank())
scores = torch.rand(500_000 if KIND == "heavy" and rank else 100)
layers = nn.Sequential()
for name, layer in {
    "embed": nn.Linear(64, 256),
    "ranker": Ranker(),
    "head": nn.Linear(256, 1),
}.items():
    layers.add_module(name, layer)
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
compilations = []
if KIND == "compiled":
    layers.head.compile(backend=lambda graph, inputs: compilations.append(1) or graph)
    layers.ranker.compile(backend=lambda graph, inputs: compilations.append(1) or graph)
for step in range(STEPS):
    if KIND == "profiles_itself" and step == 4:
        with torch.profiler.profile() as own:
            torch.ones(4).cumsum(0)
        tell("own", "aten::cumsum" in {event.name for event in own.events()})
    time.sleep(3600 if KIND == "hangs" and rank and step == 4 else 0)
    output = model(torch.randn(32, 64))
    time.sleep(0.05)
    output.square().mean().backward()
    optimizer.step()
    dist.all_reduce(stop := torch.tensor(int(os.path.exists("stop"))))
    if stop:
        break
hooks = len(nn.modules.module._global_forward_hooks), torch.autograd._profiler_enabled()
tell("result", [layers.head.weight.sum().item(), torch.rand(1).item(), len(compilations), hooks])
dist.destroy_process_group()
