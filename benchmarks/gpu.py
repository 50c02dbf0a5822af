"""Harm, accuracy and cost on a GPU: python -m benchmarks.gpu [step_time] [accuracy] [cost]

It runs on the simulated GPU, or with TORCH_OTEL_GPU=real on this machine's own.
"""

import itertools
import statistics
import sys
import tempfile

from tests.support import gpu
from tests.support.launching import Job, report

LAYOUTS = ("ddp", "fsdp", "fsdp1", "tp", "pipeline")
BACKENDS = ("nccl", "nccl2")
SLOW_LINK = {"SIMULATED_GPU_BYTES_PER_SECOND": 5e6}
"""A block's gradients then take 7 ms, beside 16 ms of its backward pass."""
PAIRS = 3


def run(*words, instrumented=True, **settings):
    """What rank 0 told, and the report."""
    with tempfile.TemporaryDirectory() as folder, Job(folder) as job:
        job.ranks(*words, launcher=instrumented, **gpu.for_ranks(), **settings).wait()
        return job.results("counters")[0], report(job.out) if instrumented else None


def layout_job(layout, backend, *more):
    return "parallel_job.py", "--device", "cuda", "--layout", layout, "--backend", backend, *more


def paired(*words, **settings):
    """Pairs of a bare run's figures and an instrumented one's, with the order alternating."""
    for pair in range(PAIRS):
        order = (False, True) if pair % 2 else (True, False)
        told = {ours: run(*words, instrumented=ours, **settings)[0] for ours in order}
        yield told[False], told[True]


def step_time():
    print(
        "| Job | Backend | Bare step | Change (range) | Waits, streams, contexts |\n|---|---|---|---|---|"
    )
    for name, backend in itertools.product((*LAYOUTS, "overlap"), BACKENDS):
        if name == "overlap":
            pairs = list(paired("gpu_cost_job.py", "overlap", backend))
        else:
            pairs = list(paired(*layout_job(name, backend, "--sync-every", 10), **SLOW_LINK))
        changes = sorted(ours["seconds"] / bare["seconds"] - 1 for bare, ours in pairs)
        counts = ("host_waits", "streams_used", "contexts")
        same = all(bare.get(count) == ours.get(count) for bare, ours in pairs for count in counts)
        print(
            f"| {name} | {backend} | {statistics.median(b['seconds'] for b, _ in pairs) * 1e3:.0f} ms "
            f"| {statistics.median(changes):+.1%} ({changes[0]:+.1%} to {changes[-1]:+.1%}) "
            f"| {'equal' if same else 'DIFFER'} |"
        )


def accuracy():
    print(
        "| Layout | Backend | Syncing every step | Every tenth | Healthy |\n|---|---|---|---|---|"
    )
    for layout, backend in itertools.product(LAYOUTS, BACKENDS):
        cells = []
        for more in (["--fault", "slow"], ["--fault", "slow", "--sync-every", 10], []):
            summary = run(*layout_job(layout, backend, *more))[1]
            findings = summary["findings"]
            said = (f"rank {f['ranks'][0]}, {f['seconds_per_step'] * 1e3:.1f} ms" for f in findings)
            cells.append(
                "; ".join(said) or (summary["verdict"] if summary["bottlenecks"] else "no finding")
            )
        print(f"| {layout} | {backend} | {' | '.join(cells)} |")


def cost():
    print("| 1,000 calls a step | Added CPU a step | Added events a step |\n|---|---|---|")
    for kind in ("synchronous", "asynchronous", "side_stream"):
        pairs = list(paired("gpu_cost_job.py", kind, "nccl", trace_first=0))
        cpu, events = (
            statistics.median(ours.get(name, 0) - bare.get(name, 0) for bare, ours in pairs)
            for name in ("cpu_a_step", "events_a_step")
        )
        bare = statistics.median(bare["cpu_a_step"] for bare, _ in pairs)
        print(f"| {kind} | {cpu * 1e3:.0f} ms, over {bare * 1e3:.0f} ms | {events:.0f} |")


if __name__ == "__main__":
    print("On real GPUs." if gpu.ON_HARDWARE else "On the simulated GPU.")
    for part in (step_time, accuracy, cost):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
