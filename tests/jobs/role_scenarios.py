"""Four ranks use groups in each of the ways that give them a role."""

import functools

import scenarios
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_otel

STEPS, BATCH = 3, 4


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


@functools.cache  # DTensor's caches would swap a mesh for an equal one of the bare run's
def mesh_of(*names):
    return dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})


def train(model):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False), []
    for batch in torch.utils.data.DataLoader(torch.ones(STEPS * BATCH, 8), BATCH):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def names_only(rank):
    mesh = mesh_of("dp_replicate", "dp_shard")
    mesh._flatten()
    dist.all_reduce(torch.ones(1), group=mesh["dp_shard"].get_group())


def from_group(rank):
    dist.DeviceMesh.from_group(dist.new_subgroups(2)[0], "cpu", mesh_dim_names=("cp",))
    dist.barrier()


def described(rank):
    """As Megatron makes its groups."""
    for description, size in {
        "TENSOR_MODEL_PARALLEL_GROUP": 2,
        "CONTEXT_PARALLEL_GROUP": 1,
    }.items():
        dist.new_subgroups(size, group_desc=description)
    train(net())
    dist.barrier()


def misleading_names(rank):
    mesh = mesh_of("tp", "pp")
    return train(fully_shard(split(net(), mesh["pp"]), mesh=mesh["tp"]))


def hsdp(rank):
    return train(fully_shard(net(), mesh=mesh_of("a", "b")))


def fsdp1(rank):
    cpu, policy = torch.device("cpu"), ModuleWrapPolicy([nn.Linear])
    return train(FullyShardedDataParallel(net(), auto_wrap_policy=policy, device_id=cpu))


def experts(rank):
    split(net(), mesh_of("a", "ep")["ep"])


def two_uses(rank):
    train(nn.parallel.DistributedDataParallel(net()))
    train(split(net(), dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")))


def late(rank):
    torch_otel.uninstrument()
    model = nn.parallel.DistributedDataParallel(net())
    group = mesh_of("a", "tp").get_group("tp")
    torch_otel.instrument(run_id="instrumented_late", trace_every=1)
    dist.barrier(group)
    train(model)


COMPARED = [misleading_names, hsdp, fsdp1]
scenarios.run_all(
    [names_only, from_group, described, *COMPARED, experts, two_uses, late], also_bare=COMPARED
)
