"""With no instrumentation, rank 1 leaves out an all-reduce, and each rank writes Flight Recorder's dumps."""

import datetime
import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
rank = dist.get_rank()
for _ in range(20):
    dist.all_reduce(torch.ones(4))
while not all(each["retired"] for each in json.loads(c10d._dump_fr_trace_json())["entries"]):
    time.sleep(0.01)  # Gloo's thread notes a call's end after it has woken this one
if rank != 1:
    dist.all_reduce(torch.ones(4), async_op=True)
for form, write in (("pickle", "_dump_fr_trace"), ("json", "_dump_fr_trace_json")):
    Path(form).mkdir(exist_ok=True)
    Path(form, f"trace_{rank}").write_bytes(getattr(c10d, write)())
print("DUMPED", flush=True)
time.sleep(600)
