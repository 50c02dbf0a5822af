"""Waste that one line removes: one_line_job.py CASE[:fixed]... Each is a run of its own."""

import itertools
import sys
import time

import torch
import torch.distributed as dist
from gpu_tools import calibrate, compute
from scenarios import tell
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

import torch_otel

STEPS = 40


class Paced(nn.Linear):
    def forward(self, x):
        time.sleep(0.03)
        return super().forward(x)


def train(model, batches=None, loss_of=torch.sum):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    began = time.perf_counter()
    for batch in batches or DataLoader(torch.ones(STEPS, 8)):
        loss_of(model(batch)).backward()
        optimizer.step()
    return time.perf_counter() - began


def anomaly_mode(fixed):
    model = DDP(nn.Sequential(Paced(8, 8), *(nn.Tanh() for _ in range(100))))
    with torch.autograd.set_detect_anomaly(not fixed):  # the line
        return train(model)


def profiler_left_on(fixed):
    model, profiler = DDP(Paced(8, 8)), torch.profiler.profile()
    profiler.start()  # the line
    if fixed:
        train(model, DataLoader(torch.ones(5, 8)))
        profiler.stop()
    seconds = train(model)
    if not fixed:
        profiler.stop()
    return seconds


def profiler_repeats(fixed):
    cycles = torch.profiler.schedule(wait=1, warmup=1, active=8)
    with torch.profiler.profile(schedule=cycles) as profiler:
        return train(DDP(Paced(8, 8)), loss_of=lambda output: profiler.step() or output.sum())


def buffers(fixed):
    layer = Paced(8, 8)
    layer.register_buffer("table", torch.ones(12_000_000))
    return train(DDP(layer, broadcast_buffers=not fixed))  # the line


class Tokenized(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.002)  # the line
            yield torch.ones(8)


def resuming(fixed):
    skipped = 0 if fixed else 1200
    return train(
        DDP(Paced(8, 8)), itertools.islice(DataLoader(Tokenized()), skipped, skipped + STEPS)
    )


class Clips(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return STEPS

    def read_clip(self):
        time.sleep(0.6 * self.seconds)

    def __getitem__(self, index):
        self.read_clip()
        time.sleep(0.1 * self.seconds)
        return torch.ones(8)

    def collate(self, rows):
        time.sleep(0.3 * self.seconds)
        return torch.stack(rows)


def slow_loader(fixed, **options):
    clips = Clips(0 if fixed else 0.15)
    return train(DDP(Paced(8, 8)), DataLoader(clips, collate_fn=clips.collate, **options))


def slow_worker(fixed):
    return slow_loader(fixed, num_workers=1, multiprocessing_context="fork")


def loss_in_a_loop(fixed):
    def pairwise_loss(output):
        return sum(output[0, n % 8] * n for n in range(6000))  # the line

    return train(DDP(Paced(8, 8)), loss_of=pairwise_loss)


def reads_back(fixed):
    def loss_of(output):
        for _ in range(20):
            time.sleep(0.002)
            compute(0.005)
            if not fixed:
                float(output.detach()[0, 0])  # the line
        return output.sum()

    torch.cuda.set_device(0)
    calibrate()
    began = time.perf_counter()
    train(nn.Linear(8, 8, device="cuda"), torch.ones(STEPS, 1, 8, device="cuda").unbind(), loss_of)
    torch.cuda.synchronize()
    return time.perf_counter() - began


def reduces_by_hand(fixed):
    """With DDP, torch 2.14 itself crashes under TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    model = Paced(8, 8)
    model.weight.register_post_accumulate_grad_hook(lambda weight: dist.all_reduce(weight.grad))
    return train(model)


def launches_block(fixed):
    return reads_back(fixed=True)


dist.init_process_group("gloo")
for case in sys.argv[1:]:
    name, _, fixed = case.partition(":")
    torch_otel.instrument(run_id=case.replace(":", "_"))
    tell(case, globals()[name](bool(fixed)))
    torch_otel.uninstrument()
    dist.barrier()
dist.destroy_process_group()
