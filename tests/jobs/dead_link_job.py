"""Both ranks reach an all_reduce that never completes, as if their link had died."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
group = dist.new_group()
if dist.get_rank() == 0:
    # Straight to the backend, below any tap: this moves rank 0 to a channel that rank 1 never reads.
    stray = group._get_backend(torch.device("cpu")).allreduce([torch.ones(0)])
dist.all_reduce(torch.ones(4), group=group)
