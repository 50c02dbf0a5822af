"""Rank 0 leaves with an operation in flight, which completes while its interpreter shuts down."""

import os
import sys
import time

import torch
import torch.distributed as dist

import torch_otel


class Lingering:
    def __init__(self):
        self.kept = dist.group.WORLD, dist.all_reduce(torch.ones(1), async_op=True)

    def __del__(self, mkdir=os.mkdir, sleep=time.sleep, is_finalizing=sys.is_finalizing):
        if is_finalizing():
            mkdir("shutting-down")
            sleep(1)


dist.init_process_group("gloo")
if dist.get_rank() == 0:
    sys.lingering = Lingering()
    if sys.argv[1] == "uninstrument":
        torch_otel.uninstrument()
else:
    while not os.path.exists("shutting-down"):
        time.sleep(0.01)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
