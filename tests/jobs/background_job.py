"""DDP beside work that its peers never wait for. It knows nothing of us: background_job.py CASE...

Both ranks work 50 ms a step. With `slow` rank 1 works 90 ms, and with `hang` it stops at step 5.
"""

import sys
import threading
import time

import torch
import torch.distributed as dist

cases, STEPS = sys.argv[1:], 20
dist.init_process_group("gloo")
rank, side = dist.get_rank(), dist.new_group()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
done = threading.Event()


class SlowToSave:
    def __reduce__(self):
        time.sleep(0.03)
        return int, ()


def train_alone(steps):
    probe = torch.nn.Linear(4, 1)
    own = torch.optim.SGD(probe.parameters(), 0.01)
    for _ in range(steps):
        probe(torch.ones(4)).sum().backward()
        own.step()


def heartbeat():
    finished = torch.zeros(1)
    while finished < 2:
        time.sleep(0.03 * (rank == 0))  # rank 1's thread spends its time waiting for rank 0's
        dist.all_reduce(finished.fill_(done.is_set()), group=side)


def repeat(work):
    while rank == 0 and not done.wait(0.005):
        work()


threads = {
    "heartbeat": heartbeat,
    "save": lambda: repeat(lambda: torch.save(SlowToSave(), "latest.pt")),
    "second_model": lambda: repeat(lambda: train_alone(2)),
}
threads = [threading.Thread(target=work) for name, work in threads.items() if name in cases]
[thread.start() for thread in threads]
if "warm_up" in cases and rank == 0:
    train_alone(3)
for step in range(STEPS):
    time.sleep(0.09 if "slow" in cases and rank == 1 else 0.05)
    if "hang" in cases and (rank, step) == (1, 5):
        time.sleep(3600)
    model(torch.ones(2, 4)).sum().backward()
    if not ("skip" in cases and (rank, step) == (0, 4)):
        optimizer.step()
    if "probe" in cases and rank == 0 and step % 6 == 2:
        train_alone(3)
done.set()
[thread.join() for thread in threads]
dist.barrier()
dist.destroy_process_group()
