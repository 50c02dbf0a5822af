"""One process with a slow first step and one slow checkpoint. It tells its own throughput."""

import time

import torch
from scenarios import tell


class Slow:
    def __reduce__(self):
        time.sleep(0.3)
        return int, ()


model = torch.nn.Linear(4, 1)
optimizer, began = torch.optim.SGD(model.parameters(), 0.1), time.perf_counter()
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(200, 4), 2)):
    time.sleep(0.5 if step == 0 else 0.002)
    model(batch).sum().backward()
    optimizer.step()
    if step == 50:
        torch.save(Slow(), "model.pt")
tell("samples_per_second", 200 / (time.perf_counter() - began))
