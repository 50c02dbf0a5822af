"""One GPU, and a host that may be too slow for it: host_bound_job.py CASE...

In `many_kernels` Python takes longer than the kernels that it issues. In `many_kernels:fixed` it
takes no time, and in `reads_back` it only waits for the GPU in the middle of a step.
In `copies_back` it does so in every pass, with a copy.
"""

import sys
import time

import torch
from gpu_tools import calibrate, compute
from scenarios import tell
from torch.utils.data import DataLoader

import torch_otel

KERNEL_S, PYTHON_S, STEPS = 0.001, 0.02, 60


def issue_kernels(case):
    if case == "many_kernels":
        time.sleep(PYTHON_S)
    compute(PYTHON_S if case.endswith("_back") else KERNEL_S)
    if case == "copies_back":
        torch.ones(1, device="cuda").cpu()


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(context, x, case):
        context.case = case
        issue_kernels(case)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        issue_kernels(context.case)
        return gradient, None


calibrate()
for case in sys.argv[1:]:
    torch_otel.instrument(run_id=case.replace(":", "_"))
    weights = torch.nn.Parameter(torch.ones(4, device="cuda"))
    optimizer = torch.optim.SGD([weights], lr=0.1)
    began = time.perf_counter()
    for _ in DataLoader(torch.ones(STEPS, 4)):
        loss = Layer.apply(weights, case).sum()
        if case == "reads_back":
            torch.cuda.synchronize()
        loss.backward()
        optimizer.step()
    torch.cuda.synchronize()
    tell(case, {"wall": time.perf_counter() - began})
    torch_otel.uninstrument()
