"""Two ranks train under each ZeRO stage, with accumulation and two parameter groups."""

import deepspeed
import scenarios
import torch
from torch import nn

STEPS, ACCUMULATED, BATCH = 3, 2, 4
# Or DeepSpeed would compile its shared-memory all-reduce, which needs g++ and bypasses Gloo.
deepspeed.ops.__compatible_ops__.update(dict.fromkeys(deepspeed.ops.__compatible_ops__, False))


def train(rank, stage):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model], lr=0.1)
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 1000)
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_accumulation_steps": ACCUMULATED,
        "zero_optimization": {"stage": stage, **buckets},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    losses = []
    data = torch.randn(STEPS * ACCUMULATED * BATCH, 8) + rank
    for batch in torch.utils.data.DataLoader(data, BATCH):
        loss = engine(batch).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def zero_0(rank):
    return train(rank, 0)


def zero_1(rank):
    return train(rank, 1)


def zero_2(rank):
    return train(rank, 2)


def zero_3(rank):
    return train(rank, 3)


ALL = [zero_0, zero_1, zero_2, zero_3]
scenarios.run_all(ALL, also_bare=ALL)
