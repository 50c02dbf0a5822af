"""Ranks that leave with work in flight, each LAG seconds after the last: LAG [destroy]"""

import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
time.sleep(float(sys.argv[1]) * dist.get_rank())
for _ in range(4):
    dist.all_reduce(torch.ones(2**18), async_op=True)
if "destroy" in sys.argv:
    dist.destroy_process_group()
