"""Exercises the simulated GPU through torch, on two ranks, and tells what it saw."""

import contextlib
import ctypes
import os
import subprocess
import threading
import time

import torch
import torch.distributed as dist
from gpu_tools import held
from scenarios import tell

COUNTERS = (
    "host_waits",
    "events_created",
    "events_recorded",
    "event_queries",
    "event_calls_during_capture",
)
rank = int(os.environ["RANK"])


def counted(action):
    """The counters that `action` raised, and by how much."""

    def read():
        return {name: getattr(ctypes.CDLL(None), f"simulated_gpu_{name}")() for name in COUNTERS}

    before = read()
    action()
    return {name: count - before[name] for name, count in read().items() if count != before[name]}


def recorded():
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def around_compute(seconds):
    start = recorded()
    torch.cuda._sleep(int(seconds * 1e9))
    return start, recorded()


def streams():
    with held():
        start, end = around_compute(0.1)
        done_at_once = end.query()
    end.synchronize()
    return {"done_at_once": done_at_once, "done": end.query(), "ms": start.elapsed_time(end)}


def full_queue():
    """Whether launches got past a long kernel that was still running."""

    def overtakes(launches):
        _, end = around_compute(0.3)
        for _ in range(launches):
            torch.cuda._sleep(1)
        return not end.query()

    with held():
        few = overtakes(900)
    torch.cuda.synchronize()
    return [few, overtakes(1200)]


def counters():
    event = torch.cuda.Event()
    return [counted(call) for call in (event.record, event.record, event.query, event.synchronize)]


def drift():
    start, end = around_compute(0.01)
    end.synchronize()
    true = start.elapsed_time(end)
    ratios = []
    for ratio in ("1e-4", "-1e-4"):
        os.environ["SIMULATED_GPU_CLOCK_DRIFT"] = ratio
        ratios.append(start.elapsed_time(end) / true - 1)
    del os.environ["SIMULATED_GPU_CLOCK_DRIFT"]
    return ratios


def capture():
    start, end = around_compute(0)
    other_stream = torch.cuda.Stream()
    calls = {
        "record inside": recorded,
        "record outside": lambda: torch.cuda.Event().record(other_stream),
        "query": end.query,
        "synchronize": end.synchronize,
        "elapsed time": lambda: start.elapsed_time(end),
        "another thread": lambda: on_a_thread(end.query),
    }
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        torch.cuda._sleep(1)
        counts = {name: counted(call) for name, call in calls.items()}
    counts["afterwards"] = counted(end.query)
    return {name: each.get("event_calls_during_capture", 0) for name, each in counts.items()}


def on_a_thread(call):
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()


def collectives():
    gathered = [None, None]
    dist.all_gather_object(gathered, f"from {rank}")
    side = dist.new_group(backend="gloo")
    with held() if rank == 1 else contextlib.nullcontext():
        dist.all_reduce(torch.ones(4, device="cuda"))
        is_done = torch.cuda.current_stream().query()
        dist.barrier(side)
    torch.cuda.synchronize()
    return {"gathered": gathered, "done": [is_done, torch.cuda.current_stream().query()]}


def instant_host():
    os.environ["SIMULATED_GPU_INSTANT_HOST"] = "1"
    start, _ = around_compute(0.01)
    torch.cuda.synchronize()
    time.sleep(0.1)
    _, end = around_compute(0.01)
    end.synchronize()
    del os.environ["SIMULATED_GPU_INSTANT_HOST"]
    return start.elapsed_time(end)


def starved():
    """Both ranks queue ten steps, and then get no CPU while the device should be running them."""
    tensor = torch.ones(4, device="cuda")
    dist.send(tensor, 0) if rank else dist.recv(tensor, 1)  # which sets up a communicator
    dist.barrier(device_ids=[rank])
    side = dist.new_group(backend="gloo")
    with held():
        dist.all_reduce(tensor)
        start = recorded()
        for _ in range(10):
            torch.cuda._sleep(10**7 * (1 + rank))
            dist.all_reduce(tensor, async_op=True).wait()
            torch.cuda._sleep(10**7 * (2 - rank))
            dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
        end = recorded()
        dist.barrier(side)
    pause = f"kill -STOP {os.getpid()}; sleep 1; kill -CONT {os.getpid()}"
    subprocess.run(["sh", "-c", pause], check=True)
    end.synchronize()
    return start.elapsed_time(end)


torch.cuda.set_device(rank)
for scenario in (streams, full_queue, counters, drift, capture, instant_host):
    tell(scenario.__name__, scenario())
dist.init_process_group("nccl")
for scenario in (collectives, starved):
    tell(scenario.__name__, scenario())
dist.destroy_process_group()
