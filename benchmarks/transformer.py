"""A rank of a DDP transformer. It takes a step for each line in, and answers with its CPU time."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist

import torch_otel

if sys.argv[1] == "instrumented":
    torch_otel.instrument()
dist.init_process_group("gloo", sys.argv[2], rank=int(os.environ["RANK"]), world_size=2)
layer = torch.nn.TransformerEncoderLayer(192, 4, 768, batch_first=True, dropout=0)
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.TransformerEncoder(layer, 4), bucket_cap_mb=2
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
loader = torch.utils.data.DataLoader(torch.randn(600, 64, 192), 6)
batches = itertools.chain.from_iterable(itertools.repeat(loader))

if sys.argv[1] == "floor":  # called at the same moments as we are, to do nothing

    def nothing(*args):
        pass

    dist.group.WORLD.register_pre_hook(1, nothing)
    dist.group.WORLD.register_post_hook(
        1, lambda args: args.work.get_future().add_done_callback(nothing)
    )
    model.register_forward_pre_hook(nothing)
    model.register_forward_hook(nothing)
    optimizer.register_step_pre_hook(nothing)
    optimizer.register_step_post_hook(nothing)

for _, batch in zip(sys.stdin, batches, strict=False):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    print(time.process_time(), flush=True)
dist.destroy_process_group()
