"""Rank 1 fails in the first attempt. Both attempts share the agent's store."""

import os

import torch.distributed as dist

import torch_otel

restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# Gloo would read the first attempt's addresses from that store, so this job needs no backend.
import torch.testing._internal.distributed.fake_pg  # noqa: E402, F401

store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("fake", store=store, rank=rank, world_size=size)
with torch_otel.step():
    dist.barrier()
torch_otel.flush()
store.set(f"flushed/{restarts}/{rank}", "")
store.wait([f"flushed/{restarts}/{1 - rank}"])
if (restarts, rank) == (0, 1):
    raise ValueError("planted")
