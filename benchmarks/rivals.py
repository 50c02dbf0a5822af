"""Whole jobs under torch-otel, under torch.profiler and under TraceML."""

import contextlib
import statistics
import tempfile
from pathlib import Path

from benchmarks.step_time import TurnTakingJob
from tests.support import gpu
from tests.support.launching import LAUNCHER, ROOT, SCRIPTS, TO_FILES, Job, free_port, torchrun

LAUNCHES, WARM_UP = 3, 3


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
    """Seconds of CPU a step, by contender. All three run at once, and mostly sleep."""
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
        return {
            name: statistics.fmean(
                float(path.read_text()) for path in job.wait().folder.glob("rank?.json")
            )
            for name, job in jobs.items()
        }


def traceml():
    launches = [side_by_side() for _ in range(LAUNCHES)]
    print("Added CPU in a rank's process, per 100 ms step of DDP, by launch:")
    for name in ("torch-otel", "TraceML"):
        added = sorted((each[name] - each["bare"]) * 1e6 for each in launches)
        print(f"  {name:32} {', '.join(f'{each:.0f}' for each in added)} us")
