"""Rank 0 blocks in a collective. Rank 1 sleeps, with a SIGTERM handler of its own."""

import signal
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
print("ready")
dist.all_reduce(torch.ones(1)) if dist.get_rank() == 0 else time.sleep(600)
