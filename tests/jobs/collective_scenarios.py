"""Collectives in all their forms, on two ranks."""

import contextlib
import gc
import threading
import time
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from scenarios import run_all
from torch import ones
from torch.distributed.device_mesh import init_device_mesh

import torch_otel

DELAY = 0.3


def variants(rank):
    world = dist.group.WORLD
    dist.all_gather([ones(1), ones(1)], ones(1))
    dist.all_gather_into_tensor(ones(4), ones(2))
    dist.reduce_scatter(ones(3), [ones(3), ones(3)])
    dist.reduce_scatter_tensor(ones(4), ones(8))
    dist.gather(ones(5), [ones(5), ones(5)] if rank == 1 else None, dst=1)
    dist.scatter(ones(6), [ones(6), ones(6)] if rank == 1 else None, src=1)
    dist.reduce(ones(7, dtype=torch.float64), dst=1)
    dist.broadcast(ones(8, dtype=torch.int8), src=1)
    world.allreduce_coalesced([ones(4), ones(5)]).wait()
    world.allgather_coalesced([[ones(2), ones(3)], [ones(2), ones(3)]], [ones(2), ones(3)]).wait()
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(ones(10), ones(5))
        dist.all_gather_into_tensor(ones(12), ones(6))
    with dist._coalescing_manager():
        dist.reduce_scatter_tensor(ones(6), ones(12))
        dist.reduce_scatter_tensor(ones(7), ones(14))
    dist.all_to_all_single(ones(6), ones(6), [3, 3], [3, 3])
    dist.all_reduce(torch.sparse_coo_tensor([[0, 5]], [1.0, 2.0], (1000,)))
    dist.monitored_barrier()
    dist.barrier()


def uneven_all_to_all(rank):
    sends, receives = ([1, 9], [1, 2]) if rank == 0 else ([2, 1], [9, 1])
    dist.all_to_all_single(ones(sum(receives)), ones(sum(sends)), receives, sends)


def objects(rank):
    gathered, shared = [None, None], ["x" * 100 if rank == 0 else None]
    dist.all_gather_object(gathered, rank)
    dist.broadcast_object_list(shared, src=0)
    return [gathered, shared]


def not_traffic(rank):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with contextlib.suppress(RuntimeError):  # older versions have no meta kernel
        dist.all_reduce(ones(3, device="meta"))
    with FakeTensorMode(), contextlib.suppress(RuntimeError):
        dist.all_reduce(ones(3))
    dist.all_reduce(ones(4))


def rank_1_waits_for(action, rank):
    """Rank 0 acts, and only then does rank 1. A barrier on another group lies between them."""
    side = dist.new_group()
    result = action() if rank == 0 else None
    dist.barrier(side)
    return action() if rank == 1 else result


def completion(rank):
    completed = threading.Event()

    def issue():
        work = dist.all_reduce(ones(1), async_op=True)
        # Added to a future that is already done, it would run here, perhaps before ours has.
        work.get_future().add_done_callback(lambda _: completed.set())
        return work

    work = rank_1_waits_for(issue, rank)
    completed.wait()
    dist.broadcast(ones(1), 0)
    work.wait()


def no_future(rank):
    dist.barrier()
    time.sleep(DELAY * rank)
    functional.reduce_scatter_tensor(ones(4), "sum", 0, dist.group.WORLD).sum().item()
    time.sleep(DELAY * rank)
    for size in (1, 2):
        dist.send(ones(size), 0) if rank else dist.recv(ones(size), 1)
    dist.send(ones(3), 0) if rank else dist.recv(ones(3))


def outlives_its_step(rank):
    def step():
        with torch_otel.step():
            work = dist.all_reduce(ones(1), async_op=True)
        torch_otel.flush()
        return work

    rank_1_waits_for(step, rank).wait()


def abandoned(rank):
    group, tensor = dist.new_group(), ones(5)
    alive = weakref.ref(tensor)
    if rank == 0:
        dist.irecv(tensor, 1, group)
        dist.isend(tensor, 1, group, tag=1)
    del tensor
    gc.collect()
    return alive() is None


def timeout(rank):
    group, options = dist.new_group(), dist.AllreduceOptions()
    options.timeout = timedelta(seconds=0.2)
    if torch.__version__ < "2.9":  # it heeds only the group's, which must also do for connecting
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=10))
    error = _error_of(lambda: group.allreduce([ones(1)], options).wait()) if rank == 0 else None
    dist.barrier()
    return error


def wait_timeout(rank):
    def start():
        work = dist.all_reduce(ones(1), async_op=True)
        return work, _error_of(lambda: work.wait(timedelta(seconds=0.1))) if rank == 0 else None

    work, error = rank_1_waits_for(start, rank)
    work.wait()
    return error


def rejected(rank):
    world = dist.group.WORLD
    errors = [_error_of(lambda: world.allgather([[ones(2)]], [ones(2)]))] if rank == 0 else []
    dist.all_reduce(ones(1))
    return errors


def threads(rank):
    def work(group):
        for _ in range(50):
            dist.all_reduce(totals[groups.index(group)].fill_(1), group=group)

    groups, totals = [dist.new_group() for _ in range(3)], [ones(1) for _ in range(3)]
    workers = [threading.Thread(target=work, args=(group,)) for group in groups]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]
    return [total.item() for total in totals]


def groups(rank):
    dist.new_group([1], timeout=timedelta(seconds=45))
    references = []
    for _ in range(3):
        group = dist.new_group()
        dist.all_reduce(ones(1), group=group)
        dist.barrier()
        dist.destroy_process_group(group)
        references.append(weakref.ref(group))
    del group
    gc.collect()
    return [reference() is None for reference in references]


def mesh(rank):
    made = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
    dist.all_reduce(ones(1), group=made.get_group("dp"))


def _error_of(call):
    try:
        call()
    except Exception as error:
        return [type(error).__name__, str(error)]


if __name__ == "__main__":
    compared = [objects, abandoned, timeout, wait_timeout, rejected, threads, groups]
    rest = [
        variants,
        uneven_all_to_all,
        not_traffic,
        completion,
        no_future,
        outlives_its_step,
        mesh,
    ]
    run_all(compared + rest, also_bare=compared)
