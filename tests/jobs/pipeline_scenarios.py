"""Two ranks train a pipeline under each schedule: pipeline_scenarios.py DEVICE [SCENARIO...]"""

import os
import sys
import time

import scenarios
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import torch_otel

DEVICE = torch.device("cpu")
if sys.argv[1] == "cuda":
    DEVICE = torch.device("cuda", int(os.environ["RANK"]))
    torch.cuda.set_device(DEVICE)
WIDTH, BATCH, MICROBATCHES, STEPS, LOSS_SECONDS = 8, 16, 4, 3, 0.01
GROUPS = {}


def slow_loss(output, target):
    time.sleep(LOSS_SECONDS)
    return (output - target).square().mean()


def shapes(index):
    shape = (BATCH // MICROBATCHES, WIDTH)
    return {
        "input_args": torch.empty(shape, device="meta", requires_grad=index > 0),
        "output_args": torch.empty(shape, device="meta", requires_grad=True),
    }


def build(kind, indices, wrap=lambda model: model):
    torch.manual_seed(0)
    if not GROUPS:
        GROUPS["pipeline"] = dist.new_group(backend="nccl") if DEVICE.type == "cuda" else None
        GROUPS["alone"] = dist.new_subgroups(1)[0]
    models = [wrap(nn.Linear(WIDTH, WIDTH).to(DEVICE)) for _ in indices]
    # Shapes can't be inferred on the simulated GPU, or by bare torch 2.14 under DDP.
    given = DEVICE.type == "cuda" or isinstance(models[0], nn.parallel.DistributedDataParallel)
    count, group = 2 * len(indices), GROUPS["pipeline"]
    stages = [
        pipelining.PipelineStage(
            model, index, count, DEVICE, group=group, **shapes(index) if given else {}
        )
        for model, index in zip(models, indices, strict=True)
    ]
    schedule = kind(stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_fn=slow_loss)

    def run(batch, method="step"):
        batch, losses = batch.to(DEVICE), []
        inputs = [batch] if 0 in indices else []
        last = {"target": batch, "losses": losses} if any(s.is_last for s in stages) else {}
        getattr(schedule, method)(*inputs, **last)
        return [loss.item() for loss in losses]

    return run, [parameter for model in models for parameter in model.parameters()]


def loader(steps=STEPS):
    return torch.utils.data.DataLoader(torch.randn(steps * BATCH, WIDTH), BATCH)


def train(run, parameters, batches=None, after_step=lambda: None):
    optimizer, losses = torch.optim.SGD(parameters, lr=0.1), []
    for batch in batches or loader():
        losses += run(batch)
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    return losses


def gpipe(rank):
    return train(*build(pipelining.ScheduleGPipe, [rank]))


def one_f_one_b(rank):
    return train(*build(pipelining.Schedule1F1B, [rank]))


def interleaved(rank):
    return train(*build(pipelining.ScheduleInterleaved1F1B, [rank, rank + 2]))


def looped(rank):
    return train(*build(pipelining.ScheduleLoopedBFS, [rank, rank + 2]))


def zero_bubble(rank):
    return train(*build(pipelining.ScheduleInterleavedZeroBubble, [rank, rank + 2]))


def zero_bubble_v(rank):
    if not issubclass(
        pipelining.ScheduleZBVZeroBubble, pipelining.schedules._PipelineScheduleRuntime
    ):
        return None  # on torch 2.8 a rank sends to itself, which Gloo can't do
    return train(*build(pipelining.ScheduleZBVZeroBubble, [rank, 3 - rank]))


def with_fsdp(rank):
    from torch.distributed.fsdp import fully_shard

    def wrap(model):
        return fully_shard(model, mesh=dist.DeviceMesh.from_group(GROUPS["alone"], DEVICE.type))

    return train(*build(pipelining.Schedule1F1B, [rank], wrap))


def with_ddp(rank):
    def wrap(model):
        return nn.parallel.DistributedDataParallel(model, process_group=GROUPS["alone"])

    return train(*build(pipelining.ScheduleGPipe, [rank], wrap))


def no_optimizer(rank):
    run, _ = build(pipelining.Schedule1F1B, [rank])
    return [run(batch) for batch in loader()]


def prefetching(rank):
    def one_ahead(batches):
        held = next(batches)
        for batch in batches:
            yield held
            held = batch
        yield held

    return train(*build(pipelining.Schedule1F1B, [rank]), one_ahead(iter(loader())))


def one_loader(rank):
    pipeline = build(pipelining.Schedule1F1B, [rank])
    return train(*pipeline, [torch.ones(BATCH, WIDTH)] * STEPS if rank else None)


def declared(rank):
    run, _ = build(pipelining.Schedule1F1B, [rank])
    for batch in loader():
        with torch_otel.step():
            run(batch)
    return []


def evaluating(rank):
    if not hasattr(pipelining.Schedule1F1B, "eval"):
        return None
    run, parameters = build(pipelining.Schedule1F1B, [rank])
    return train(run, parameters, after_step=lambda: [run(batch, "eval") for batch in loader(2)])


ALL = [gpipe, one_f_one_b, interleaved, looped, zero_bubble, zero_bubble_v, with_fsdp, with_ddp]
ALL += [no_optimizer, prefetching, one_loader, declared, evaluating]
chosen = [each for each in ALL if each.__name__ in sys.argv[2:]] or ALL
scenarios.run_all(chosen, also_bare=chosen)
