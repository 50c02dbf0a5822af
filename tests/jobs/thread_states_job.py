"""Counts the Python thread states that Gloo's threads make while they complete all-reduces."""

import threading

import torch
import torch.distributed as dist
from scenarios import tell

this_state, first_seen_on = threading.local(), []


def note_state(future):
    if not hasattr(this_state, "is_seen"):
        this_state.is_seen = True
        first_seen_on.append(threading.get_native_id())


dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()
for index in range(20):
    if dist.get_rank() == 0:
        noted = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(note_state)
        store.set(f"watched {index}", "")
        noted.wait()
    else:  # late, so that rank 0's callbacks run on Gloo's thread
        store.wait([f"watched {index}"])
        dist.all_reduce(torch.ones(1))
if dist.get_rank() == 0:
    tell("threads", first_seen_on)
dist.barrier()
dist.destroy_process_group()
