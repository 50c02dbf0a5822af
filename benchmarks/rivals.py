"""Whole jobs under torch-otel, under torch.profiler and under TraceML."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import paced_job
from benchmarks.step_time import TurnTakingJob
from tests.support import gpu
from tests.support.launching import (
    LAUNCHER,
    ROOT,
    SCRIPTS,
    TO_FILES,
    Job,
    eventually,
    free_port,
    torchrun,
)

LAUNCHES, WARM_UP = 2, 3


def added_cpu(kind, device, steps, **settings):
    """A rank's seconds a step when bare, and what `kind` adds to them."""
    with (
        TurnTakingJob("deep_fsdp", "bare", device, **settings) as bare,
        TurnTakingJob("deep_fsdp", kind, device, **settings) as other,
    ):
        used = []
        for _ in range(WARM_UP + steps):
            bare.step()
            other.step()
            used.append((bare.cpu, other.cpu))
    base, cost = (
        (last - first) / steps for first, last in zip(used[WARM_UP - 1], used[-1], strict=True)
    )
    return base, cost - base


def deep_fsdp():
    print("Added CPU in an FSDP2 step of 768 collectives:")
    for label, (base, added) in {
        "torch-otel, simulated GPU": added_cpu("instrumented", "cuda", 101, **gpu.simulated()),
        "torch.profiler with export, Gloo": added_cpu("profiled", "cpu", 10),
    }.items():
        print(f"  {label:32} {added * 1e3:5.0f} ms, over {base * 1e3:.0f} ms")


def side_by_side():
    """`cpu_a_step` by contender. All three run at once, and mostly sleep."""
    script = ROOT / "benchmarks" / "paced_job.py"
    ports = ["--master-port", free_port(), "--aggregator-port", free_port()]
    commands = {
        "bare": [*torchrun(), script],
        "torch-otel": [LAUNCHER, *torchrun(), script],
        "TraceML": [SCRIPTS / "traceml", "run", script, "--mode", "summary", *ports],
    }
    commands["TraceML"] += ["--nproc-per-node", 2, "--args", "--traceml"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(Job(Path(folder, name))).start(*words, **TO_FILES)
            for name, words in commands.items()
        }
        with ThreadPoolExecutor(len(jobs)) as pool:
            return dict(zip(jobs, pool.map(cpu_a_step, jobs.values()), strict=True))


def cpu_a_step(job):
    """Seconds for each rank: in the ranks' own processes, and in all that the command started."""

    def used_at(mark):
        eventually((job.folder / mark).exists, 300)
        command = psutil.Process(job.processes[0].pid)
        processes = [command, *command.children(recursive=True)]
        used = {each: sum(each.cpu_times()[:2]) for each in processes}
        return sum(s for each, s in used.items() if "LOCAL_RANK" in each.environ()), sum(
            used.values()
        )

    before, after = used_at("began"), used_at("ended")
    job.wait()
    return [(last - first) / paced_job.STEPS / 2 for first, last in zip(before, after, strict=True)]


def traceml():
    launches = [side_by_side() for _ in range(LAUNCHES)]
    print("Added CPU for a rank in a 100 ms step of DDP, by launch:")
    for name in ("torch-otel", "TraceML"):
        for index, where in enumerate(("its own process", "all processes")):
            added = [(each[name][index] - each["bare"][index]) * 1e6 for each in launches]
            print(f"  {name:12} {where:19} {', '.join(f'{each:.0f}' for each in added)} us")
