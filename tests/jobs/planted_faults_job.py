"""Trains again and again, with an exception planted in each of our hooks in turn."""

import logging
import random
import tempfile

import torch
import torch.distributed as dist
from scenarios import tell

import torch_otel
from torch_otel.capture import guard

planted, seen = None, set()
real_guarded = guard.guarded


def guarded(function, name=None):
    """Every hook passes through the guard, so this finds them all."""
    part = name or guard.part_name(function)

    def sabotaged(*args, **kwargs):
        seen.add(part)
        if part == planted:
            raise RuntimeError("planted")
        return function(*args, **kwargs)

    return real_guarded(sabotaged, part)


def train():
    random.seed(0)
    torch.manual_seed(0)
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    for index, batch in enumerate(torch.utils.data.DataLoader(torch.randn(16, 4), 2, shuffle=True)):
        scaler.scale(model.eval().train()(batch * random.random()).sum()).backward()
        optimizer.step() if index % 2 else (scaler.step(optimizer), scaler.update())
        dist.reduce_scatter_tensor(
            torch.ones(2), torch.ones(2), dist.ReduceOp.SUM, async_op=True
        ).wait()
    with torch_otel.step(), tempfile.NamedTemporaryFile() as file:
        torch_otel.add_items(tokens=1)
        torch.save(model.state_dict(), file.name)
    dist.destroy_process_group()
    return repr(([p.tolist() for p in model.parameters()], random.random(), torch.rand(1).item()))


def instrumented():
    torch_otel.instrument()
    digest = train()
    torch_otel.flush()
    fired = planted in guard.errors
    torch_otel.uninstrument()
    return digest == bare, fired


guard.guarded = guarded  # before the modules that use it are imported
logging.disable(logging.WARNING)
bare = train()
instrumented()
outcomes = {}
for planted in sorted(seen):
    outcomes[planted] = instrumented()
tell("outcomes", outcomes)
