"""Whether time and memory stay flat over a million steps: python -m benchmarks.soak [LOOP...]"""

import sys
import tempfile

from tests.support import gpu
from tests.support.launching import ROOT, Job

LOOPS, STEPS = ("normal", "no-optimizer", "evaluation", "gpu"), 1_000_000


def soak(loop):
    with tempfile.TemporaryDirectory() as folder, Job(folder) as job:
        settings = gpu.for_ranks(1) if loop == "gpu" else {}
        job.start(sys.executable, ROOT / "benchmarks" / "long_job.py", loop, STEPS, **settings)
        lines = job.wait(seconds=7200).output.splitlines()
    tenths = [list(map(float, line.split())) for line in lines if line[:1].isdigit()][:10]
    sizes, seconds, references = zip(*tenths[1:], strict=True)  # the first is warm-up
    costs = [each / reference for each, reference in zip(seconds, references, strict=True)]
    print(
        f"| {loop} | {seconds[0] * 1e6:.0f} µs | {sum(costs[-3:]) / sum(costs[:3]) - 1:+.0%} "
        f"| {(sizes[-1] - sizes[0]) / 1e6:+.1f} MB |",
        flush=True,
    )
    print(loop, "MB", [round(size / 1e6) for size in sizes], file=sys.stderr)
    print(loop, "CPU", [round(cost / costs[0], 2) for cost in costs], file=sys.stderr)


if __name__ == "__main__":
    print(
        "| Loop | CPU a step, torch's included | Its change | Change in memory |\n|---|---|---|---|"
    )
    for loop in sys.argv[1:] or LOOPS:
        soak(loop)
