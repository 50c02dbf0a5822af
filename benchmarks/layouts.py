"""Verdicts and predicted gains under each kind of parallelism: python -m benchmarks.layouts [SEED]

Each job has four ranks, and every block on every rank varies in time. A predicted gain is compared
with rerunning the same job without the fault.
"""

import argparse
import random
import sys
import tempfile
from collections import defaultdict
from typing import NamedTuple

from tests.support import gpu
from tests.support.launching import Job
from torch_otel.report.facts import Analysis
from torch_otel.report.present.summary import summarize
from torch_otel.report.sources import reader

LAYOUTS = ("ddp", "fsdp", "fsdp1", "tp", "tp-fsdp", "pipeline", "pipeline-fsdp")
RANKS, JITTER, STEPS = 4, 0.1, 16


class Outcome(NamedTuple):
    right: bool
    healthy_blamed: int
    gain_error: float | None


def run(device, layout, seed, *more):
    """The true seconds a step, and the report."""
    words = ["--device", device, "--layout", layout, "--seed", seed, "--jitter", JITTER]
    # Four ranks share two cores, so the blocks are long enough to outweigh the host's own work.
    words += ["--steps", STEPS, "--block-seconds", 0.016, *more]
    settings = gpu.for_ranks(RANKS) if device == "cuda" else {}
    with tempfile.TemporaryDirectory() as folder, Job(folder) as job:
        job.ranks("parallel_job.py", *words, ranks=RANKS, **settings).wait()
        return job.results("counters")[0]["seconds"], report(job)


def report(job):
    loaded = reader.load(str(job.out))
    return summarize(Analysis(loaded.run), loaded)


def said(summary):
    """Each finding and bottleneck: what it names, and its gain."""
    named = [((f["kind"], f["ranks"]), f.get("share")) for f in summary["findings"]]
    named += [((c["cause"], c["ranks"]), None) for c in summary["correctness"]]
    return named + [((b["cause"], b["ranks"]), b["share"]) for b in summary["bottlenecks"]]


def cases(device, layout, seed):
    """Each has its name, the report, what that should name, and the true gain."""
    choose = random.Random(f"{seed} {device} {layout}")
    healthy, summary = run(device, layout, seed)
    yield "healthy", summary, None, None
    stages = {"pipeline": 4, "pipeline-fsdp": 2}.get(layout, 1)
    for fault in ("slow", "data"):
        # A lone last stage does work that no other rank does, so it has no peer.
        rank = choose.randrange(RANKS - (layout == "pipeline"))
        more = ["--fault", fault, "--rank", rank, "--slowdown", choose.uniform(1.3, 2)]
        seconds, summary = run(device, layout, seed, *more)
        yield fault, summary, ("straggler", [rank]), 1 - healthy / seconds
    if stages > 1:
        seconds, summary = run(device, layout, seed, "--fault", "heavy-stage")
        # The same work, spread evenly.
        balanced, _ = run(device, layout, seed, "--block-seconds", 0.016 * (stages + 1) / stages)
        last = list(range(RANKS - RANKS // stages, RANKS))
        yield "heavy stage", summary, ("stage_imbalance", last), 1 - balanced / seconds


def judge(summary, expected, gain):
    found = said(summary)
    culprits = expected[1] if expected and expected[0] == "straggler" else []
    blamed = {rank for each in summary["findings"] for rank in each["ranks"]} - set(culprits)
    predicted = next((share for named, share in found if named == expected), None)
    right = [named for named, _ in found] == ([expected] if expected else [])
    return Outcome(right, len(blamed), None if predicted is None else predicted - gain)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("seeds", nargs="*", type=int, default=[202])
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS)
    parser.add_argument("--devices", nargs="+", default=["cpu", "cuda"])
    arguments, rows = parser.parse_args(), defaultdict(list)
    for seed in arguments.seeds:
        for device in arguments.devices:
            for layout in arguments.layouts:
                for name, summary, expected, gain in cases(device, layout, seed):
                    rows[layout].append(outcome := judge(summary, expected, gain))
                    error = (summary["replay"] or {}).get("error")
                    print(
                        seed, device, layout, name, outcome, said(summary), error, file=sys.stderr
                    )
    print("| Layout | Runs | Right | Healthy ranks blamed | Gains within 5 points | Worst gain |")
    print("|---|---|---|---|---|---|")
    for layout, outcomes in rows.items():
        errors = [each.gain_error for each in outcomes if each.gain_error is not None]
        print(
            f"| {layout} | {len(outcomes)} | {sum(each.right for each in outcomes)} "
            f"| {sum(each.healthy_blamed for each in outcomes)} "
            f"| {sum(abs(error) <= 0.05 for error in errors)} of {len(errors)} "
            f"| {max(errors, key=abs, default=0) * 100:+.1f} |"
        )


if __name__ == "__main__":
    main()
