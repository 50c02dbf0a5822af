"""The Python API: python explicit_steps.py && torch-otel report torch-otel-runs"""

import time

import torch

import torch_otel

torch_otel.instrument(trace_every=10)
torch_otel.set_step(48_000)  # as after a resume


@torch_otel.wait_counter("tokenize")
def next_batch():
    time.sleep(0.005)
    return torch.randint(100, (8, 128))


model = torch.nn.Embedding(100, 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10):
    with torch_otel.step():
        tokens = next_batch()
        optimizer.zero_grad()
        model(tokens).square().mean().backward()
        optimizer.step()
        torch_otel.add_items(samples=len(tokens), tokens=tokens.numel())
