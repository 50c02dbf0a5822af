"""What stack samples cost: python -m benchmarks.stack_sampling

The figure is all the CPU time of the sampling thread, its wake-ups included, while the main thread
trains a transformer. The training thread can't lose more than that to it.
"""

import threading
import time

import torch

from torch_otel.model.clock import SYSTEM_CLOCK
from torch_otel.model.settings import Settings
from torch_otel.process.steps.stack_samples import StackSamples

SECONDS = 30


def sample(found):
    rate, idle = Settings().stack_sample_rate, threading.Event()
    samples, count, inside = StackSamples(SYSTEM_CLOCK, rate), 0, 0.0
    samples.take(threading.main_thread().ident)
    began, spent = time.monotonic(), time.thread_time()
    while time.monotonic() - began < SECONDS:
        idle.wait(max(samples.due_at - SYSTEM_CLOCK.now(), 0))
        inside -= time.thread_time()
        samples.take(threading.main_thread().ident)
        inside += time.thread_time()
        count += 1
    each = (time.thread_time() - spent) / count
    found.append(
        f"{each * 1e6:.0f} us a sample, {inside / count * 1e6:.0f} us of it not waking up: "
        f"{each * rate:.3%} of the time at {rate} a second, "
        f"and {each * count / SECONDS:.3%} in the first seconds, at {count / SECONDS:.0f} a second."
    )


def main():
    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    model, found = torch.nn.TransformerEncoder(layer, 4), []
    optimizer = torch.optim.AdamW(model.parameters())
    threading.Thread(target=sample, args=(found,)).start()
    while not found:
        model(torch.ones(8, 64, 128)).sum().backward()
        optimizer.step()
    print(found[0])


if __name__ == "__main__":
    main()
