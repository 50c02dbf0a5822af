"""A DDP job to compare with itself, with `--extra` seconds a step planted in one `--part`."""

import argparse
import gc
import io
import os
import random
import time

import torch
import torch.distributed as dist
from scenarios import tell
from torch import nn
from torch.utils.data import DataLoader, default_collate

parser = argparse.ArgumentParser()
parser.add_argument("--part", choices=["data", "compute", "checkpoint", "other"])
parser.add_argument("--extra", type=float, default=0.0)
parser.add_argument("--work", choices=["sleep", "matmul"], default="sleep")
parser.add_argument("--steps", type=int, default=82)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--bucket", type=int, default=25)
parser.add_argument("--pause-at", type=int, nargs="*", default=[], help="until go-on-STEP exists")
options = parser.parse_args()
SAVE_EVERY = 10


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.drift, self.matrix = nn.Linear(8, 1), 0.0, torch.randn(512, 512)

    def forward(self, x):
        if options.work == "sleep":
            # A slow spell lasts for several steps, as on a shared host.
            self.drift = 0.7 * self.drift + random.gauss(0, 0.02)
            time.sleep(0.05 * (1 + self.drift))
        else:
            for _ in range(12):
                self.matrix @ self.matrix
        if options.part == "compute":
            time.sleep(options.extra)  # compute
        return self.head(x).sum()


class SlowDisk(io.RawIOBase):
    delay = options.extra * SAVE_EVERY

    def write(self, data):
        time.sleep(self.delay)  # checkpoint
        self.delay = 0
        return len(data)


def collate(samples):
    if options.part == "data":
        time.sleep(options.extra)  # data
    return default_collate(samples)


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Model(), bucket_cap_mb=options.bucket)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
samples = torch.ones(options.steps * options.batch, 8)
ends = []
gc.collect()  # on some versions the imports leave a full collection due, which takes several steps
for step, batch in enumerate(DataLoader(samples, options.batch, collate_fn=collate)):
    while step in options.pause_at and not os.path.exists(f"go-on-{step}"):
        time.sleep(0.05)
    model(batch).backward()
    optimizer.step()
    ends.append(time.time())
    optimizer.zero_grad()
    if options.part == "other":
        time.sleep(options.extra)  # other
    if options.part == "checkpoint" and step % SAVE_EVERY == 5 and dist.get_rank() == 0:
        torch.save(model.state_dict(), SlowDisk())
tell("step", (ends[-1] - ends[1]) / (options.steps - 2))
tell("ends", ends)
dist.destroy_process_group()
