"""The simulated driver blocks in its queries, or answers them with an error: driver_faults_job.py blocks|fails"""

import ctypes
import os
import sys
import time
from pathlib import Path

import torch
from gpu_tools import held

DEVICE_SIDE_ASSERT, BLOCK = 710, -1
simulator = ctypes.CDLL(None)
weight = torch.nn.Parameter(torch.ones(4, device="cuda"))
optimizer = torch.optim.SGD([weight], lr=0.1)


def step():
    (weight * 2).sum().backward()
    optimizer.step()


def has_stalled():
    files = Path(os.environ["OTEL_PYTHON_TORCH_OUTPUT_DIR"]).glob("*/*.traces.*")
    return any("in wait_for_a_stall" in path.read_text() for path in files)


def wait_for_a_stall():
    """With the GIL held in the blocked query, this loop would never run again."""
    while not (simulator.simulated_gpu_blocked_queries() and has_stalled()):
        time.sleep(0.05)


for _ in range(3):
    step()
if sys.argv[1] == "fails":
    simulator.simulated_gpu_fail_queries(DEVICE_SIDE_ASSERT)
    for _ in range(8):
        step()
    simulator.simulated_gpu_fail_queries(0)
else:
    with held():
        step()
        simulator.simulated_gpu_fail_queries(BLOCK)
        wait_for_a_stall()
        simulator.simulated_gpu_fail_queries(0)
step()
