"""Frees a DDP model, and with it the group, while Gloo's thread still has Python to run."""

import sys
import threading
import time
import weakref

import torch
import torch.distributed as dist
from scenarios import tell

called = threading.Event()


def linger(future):
    called.set()
    time.sleep(1)


dist.init_process_group("gloo")
store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Linear(1, 1), process_group=dist.new_group()
)
groups = [weakref.ref(model.process_group)]
if "replaced" in sys.argv:
    first = model.process_group
    model._update_process_group(dist.new_group())
    groups.append(weakref.ref(model.process_group))
    dist.destroy_process_group(first)
    del first
if rank == 1:  # late, so that rank 0's callback runs on Gloo's thread
    store.wait(["watched"])
future = dist.all_reduce(torch.ones(1), group=model.process_group, async_op=True).get_future()
if rank == 0:
    future.add_done_callback(linger)
    store.set("watched", "")
    called.wait()
future.wait()
dist.destroy_process_group(model.process_group)
replaced_is_alive = any(each() is not None for each in groups[:-1])
del model
tell("alive", [replaced_is_alive, groups[-1]() is not None])
dist.barrier()
dist.destroy_process_group()
