"""What the GPU jobs share. They run on the simulated GPU and on a real one."""

import contextlib
import ctypes
import json
import os
import time

import torch

COUNTERS = ("host_waits", "streams_used", "contexts", "events_created", "events_recorded")
COUNTERS += ("timed_events_created",)
COUNTERS += ("event_queries", "event_calls_during_capture")
_library = ctypes.CDLL(None)
SIMULATED = hasattr(_library, "simulated_gpu_host_waits")
_cycles_a_second = 1e9


def calibrate():
    """A real GPU's `_sleep` counts cycles of its clock."""
    global _cycles_a_second
    for _ in range(0 if SIMULATED else 2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.cuda._sleep(300_000_000)
        torch.cuda.synchronize()
        _cycles_a_second = 300_000_000 / (time.perf_counter() - start)


def compute(seconds):
    torch.cuda._sleep(int(seconds * _cycles_a_second))


@contextlib.contextmanager
def held():
    """The current stream gets no further until this ends. A real one is only kept busy for a while."""
    if not SIMULATED:
        compute(2.5)
        yield
        return
    _library.simulated_gpu_hold(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    try:
        yield
    finally:
        _library.simulated_gpu_release()


def counters():
    return {name: getattr(_library, f"simulated_gpu_{name}")() for name in COUNTERS if SIMULATED}


def tell_counters(key="counters", **more):
    line = json.dumps([int(os.environ.get("RANK", 0)), key, counters() | more])
    os.write(1, f"\nTOLD {line}\n".encode())
