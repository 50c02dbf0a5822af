"""Loops that train wrongly, and healthy ones that look like them. Each is a run of its own."""

import contextlib
import copy

import numpy as np
import torch
import torch.distributed as dist
from scenarios import run_all
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

STEPS = 12
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))


def batches(seed, count=STEPS):
    return torch.randn(count, 4, 8, generator=torch.Generator().manual_seed(seed))


def train(model, data, loss_of=None, optimizer=None, before_update=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(data):
        (loss_of(step, batch) if loss_of else model(batch).square().mean()).backward()
        before_update()
        optimizer.step()
        optimizer.zero_grad()
    return [each.sum().item() for each in model.parameters()]


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= 2


# The loss


@scenario
def nan_on_one_rank(rank):
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(batches(rank, 2 * STEPS)):
        counted = torch.full([4, 8], float((rank, step) != (1, 10)))
        loss = (model(batch) * counted).sum() / counted.sum()  # divides by zero
        loss = loss / 2
        loss.backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


@scenario
def infinite_everywhere(rank):
    model = DDP(network())
    scale = [1.0] * 4 + [float("inf")] * STEPS
    train(model, batches(rank), lambda step, x: (model(x).square().mean() * scale[step]).bfloat16())


@scenario
def nan_in_one_of_two_losses(rank):
    both = nn.ModuleList([DDP(network()), DDP(network())])

    def loss_of(step, batch):
        both[0](batch).sum().backward()
        return both[1](batch).sum() * (float("nan") if (rank, step) == (1, 6) else 1.0)

    train(both, batches(rank), loss_of)


@scenario
def scaler_skips(rank):
    model, scaler = DDP(network()), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(batches(rank)):
        loss = model(batch).square().mean() * (float("inf") if step in (0, 1, 2, 3, 7) else 1.0)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@scenario
def loop_skips(rank):
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(batches(rank, 2 * STEPS)):
        (model(batch).square().mean() * (1.0 if step % 2 else float("nan"))).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()


# Replicas


@scenario
def head_bypassed(rank):
    both = nn.ModuleList([DDP(network()), DDP(nn.Linear(8, 16))])

    def loss_of(step, batch):
        dist.all_reduce(torch.ones(1))  # a metric
        dist.all_gather([torch.empty(32), torch.empty(32)], torch.ones(32))  # and predictions
        return both[1].module(both[0](batch)).square().mean()

    return train(both, batches(rank), loss_of)


@scenario
def bypassed_after_evaluation(rank):
    model = DDP(network())
    train(model, batches(rank, 30), lambda n, x: (model.module if n > 19 else model)(x).mean())


@scenario
def never_syncs(rank):
    model = DDP(network())
    with model.no_sync():
        train(model, batches(rank))


@scenario
def accumulates(rank):
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number, batch in enumerate(batches(rank, 3 * STEPS), 1):
        with model.no_sync() if number % 3 else contextlib.nullcontext():
            model(batch).sum().backward()
        if number % 3 == 0:
            optimizer.step()


@scenario
def accumulates_again(rank):
    accumulates(rank)


@scenario
def reduced_by_hand(rank):
    model = DDP(network())
    with model.no_sync():
        train(
            model, batches(rank), before_update=lambda: average(p.grad for p in model.parameters())
        )


@scenario
def local_sgd(rank):
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for part in batches(rank, 24).split(8):
        train(model.module, part, optimizer=optimizer)
        average(each.data for each in model.parameters())


@scenario
def teacher_and_own_weights(rank):
    """The teacher gets gradients and no updates, and the expert is each rank's own."""
    teacher, model, expert = DDP(network()), DDP(network()), copy.deepcopy(network())
    trained = nn.ModuleList([model, expert])
    train(trained, batches(rank), lambda _, x: (expert(model(x)) - teacher.module(x)).sum())


@scenario
def head_at_rest(rank):
    """Its gradients are zeroed and not dropped, and it is never used again."""
    both = nn.ModuleList([DDP(network()), DDP(network())])
    optimizer = torch.optim.SGD(both.parameters(), lr=0.01)
    for step, batch in enumerate(batches(rank)):
        both[step > 0](batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


@scenario
def wrapped_twice(rank):
    first = DDP(network())
    train(DDP(first.module), batches(rank))


@scenario
def zero_optimizer(rank):
    model = DDP(network())
    train(
        model, batches(rank), optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD)
    )


# Batches


@scenario
def no_sampler(rank):
    return train(DDP(network()), DataLoader(batches(0).flatten(0, 1), 4, shuffle=True))


@scenario
def no_sampler_and_own_dropout(rank):
    model = DDP(nn.Sequential(nn.Dropout(), network()))
    torch.manual_seed(rank)
    train(model, DataLoader(batches(0).flatten(0, 1), 4))


@scenario
def loss_divides_the_batch(rank):
    model = DDP(nn.Sequential(nn.Dropout(), network()))
    train(model, batches(0), lambda _, x: model(x)[rank::2].square().mean())


@scenario
def one_seed_under_fsdp(rank):
    model = fully_shard(network(), mesh=init_device_mesh("cpu", [2]))
    train(model, (torch.randn(4, 8) for _ in range(STEPS)))


@scenario
def no_sampler_and_no_wrapper(rank):
    model = network()
    loader = DataLoader(batches(0).numpy(), 1, collate_fn=np.stack)
    train(
        model,
        loader,
        lambda _, x: model(torch.from_numpy(x)).square().mean(),
        before_update=lambda: average(p.grad for p in model.parameters()),
    )


@scenario
def sampler_and_one_evaluation_set(rank):
    model, rows = DDP(network()), batches(0).flatten(0, 1)

    def evaluate():
        with torch.no_grad():
            model(torch.randn(4, 8))

    train(model, DataLoader(rows, 2, sampler=DistributedSampler(rows)), before_update=evaluate)


@scenario
def loop_divides_the_batch(rank):
    model = DDP(network())
    train(model, DataLoader(batches(0).flatten(0, 1), 4), lambda _, x: model(x[rank::2]).sum())


@scenario
def loop_divides_with_no_wrapper(rank):
    model = network()
    train(
        model,
        DataLoader(batches(0).flatten(0, 1), 4),
        lambda _, x: model(x[rank::2]).sum(),
        before_update=lambda: average(p.grad for p in model.parameters()),
    )


@scenario
def one_mask_and_other_texts(rank):
    class Reader(nn.Linear):
        def forward(self, mask, texts):
            return super().forward(mask * len(texts[0]))

    model = DDP(Reader(8, 8))
    train(model, batches(0), lambda step, x: model(x, texts=["word" * (rank + 1)]).sum())


@scenario
def fixed_batch(rank):
    train(DDP(network()), [batches(0)[0]] * STEPS)


def train_trunk_and_head(data):
    trunk, head = DDP(network()), DDP(network())
    train(nn.Sequential(trunk, head), data)


@scenario
def fixed_batch_through_two_wrappers(rank):
    train_trunk_and_head([batches(0)[0]] * STEPS)


@scenario
def no_sampler_and_two_wrappers(rank):
    train_trunk_and_head(batches(0))


@scenario
def later_stage_of_a_fixed_batch(rank):
    """As in a pipeline, it is handed activations, which change because the weights before it do."""
    train(DDP(network()), [each.clone().requires_grad_() for each in batches(0)])


@scenario
def one_mask_and_other_activations(rank):
    model, masks = DDP(nn.Bilinear(8, 8, 1)), batches(2)
    train(model, batches(rank), lambda n, x: model(x.clone().requires_grad_(), masks[n]).sum())


@scenario
def tensor_parallel(rank):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    mesh = init_device_mesh("cpu", [2], mesh_dim_names=["tp"])
    model = parallelize_module(network(), mesh, plan)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(batches(0).flatten(0, 1), 4):
        model(batch).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    run_all(SCENARIOS, also_bare=[head_bypassed, no_sampler])
