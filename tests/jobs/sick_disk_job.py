"""Its disk hangs, or is full for a while, from step 5 on: sick_disk_job.py hung|full|sources

With `sources` it is the disk that holds the job's code. It tells when its last line ran.
"""

import errno
import os
import sys
import threading
import time

import torch
from scenarios import tell

import torch_otel

fault, step = sys.argv[1], 0
folder = __file__ if fault == "sources" else os.environ["OTEL_PYTHON_TORCH_OUTPUT_DIR"]


def on_event(event, arguments):
    if event == "open" and str(arguments[0]).startswith(folder):
        if fault == "full" and 5 <= step < 15:
            raise OSError(errno.ENOSPC, "No space left on device")
        if fault == "sources" or (fault == "hung" and step >= 5):
            threading.Event().wait()


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
sys.addaudithook(on_event)
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(20, 4))):
    model(batch).sum().backward()
    optimizer.step()
    torch.save(step, "saved")
    if step in (3, 10):
        tell("flushed", torch_otel.flush(1 if step == 10 else 400))
tell("ended", time.time())
