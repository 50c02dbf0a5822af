"""Jobs that go quiet for a while, and aren't hung: resting_job.py notebook|server|suspended|prefetchers."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist


def train(batches=None):
    for batch in torch.utils.data.DataLoader(torch.ones(5, 8)) if batches is None else batches:
        model(batch).sum().backward()
        optimizer.step()


def await_stalls(count):
    folder = Path(os.environ["OTEL_PYTHON_TORCH_OUTPUT_DIR"])
    while sum('"pytorch.stall.reason"' in p.read_text() for p in folder.glob("*/*.rare.*")) < count:
        time.sleep(0.1)


def serve():
    dist.init_process_group("gloo")
    requests = queue.Queue()
    for number in range(6):
        requests.put(number)
    threading.Thread(target=lambda: (await_stalls(2), requests.put(-1)), daemon=True).start()
    request = torch.zeros(1)
    while request >= 0:
        request = (
            torch.full((1,), float(requests.get())) if dist.get_rank() == 0 else torch.zeros(1)
        )
        dist.broadcast(request, 0)
    dist.destroy_process_group()


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.08)
        return torch.ones(8)


def from_a_thread():
    batches = queue.Queue(2)
    threading.Thread(target=lambda: [batches.put(Slow()[n][None]) for n in range(40)]).start()
    return (batches.get() for _ in range(40))


if sys.argv[1] == "server":
    serve()
    sys.exit()
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
if sys.argv[1] == "notebook":
    train()
    await_stalls(1)
    train()
elif sys.argv[1] == "suspended":
    for _ in range(3):
        train()
        time.sleep(0.5)
        # Several times, since one may fall in a turn of our thread and go unseen.
        subprocess.Popen(["sh", "-c", f"sleep 2.2; kill -CONT {os.getpid()}"])
        os.kill(os.getpid(), signal.SIGSTOP)
    train()
else:
    train(torch.utils.data.DataLoader(Slow(), num_workers=1, multiprocessing_context="fork"))
    train(from_a_thread())
