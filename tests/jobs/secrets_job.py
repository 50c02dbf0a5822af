"""Has a made-up secret in each place that text could leave from. Its files say when to go on."""

import os
import threading
import time

import torch
from opentelemetry import trace

import torch_otel

URL = "https://alice:" + "FAKE" + "PASSWORD@bucket.example/7.tar?X-Amz-Signature=" + "FAKE" + "SIG"


def upload(**options):
    while not os.path.exists("go-on"):
        time.sleep(0.05)


def download(rows, token="FAKEDEFAULT"):
    if int(rows[0][0]) == 3:
        fetch("FAKEINWORKER")
    return torch.stack(rows)


def fetch(token):
    raise OSError(f"file 3 is corrupt: 403 for url: {URL}")


@torch.compile(backend="eager")
def scale(x, mode):
    return x * len(mode)


model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
rows = torch.arange(8.0).reshape(8, 1)
loader = torch.utils.data.DataLoader(
    rows, collate_fn=download, num_workers=1, multiprocessing_context="fork"
)
try:
    with trace.get_tracer("job").start_as_current_span("epoch of mine", attributes={"url": URL}):
        for step, batch in enumerate(loader):
            model(scale(batch, "FAKE" + "GUARD" * (step + 1))).sum().backward()
            optimizer.step()
            saving = threading.Thread(target=torch.save, args=(1, "saved"), name=f"upload {URL}")
            saving.start(), saving.join()
            torch.save({"key": "FAKECHECKPOINT"}, "saved")
            with torch_otel.wait_counter(URL):
                pass
            if step == 2:
                upload(api_key="FAKESOURCELINE")  # token=FAKECOMMENT
except OSError as error:
    raise RuntimeError('gave up: {"api_key": "' + "FAKE" + 'JSON"}') from error
