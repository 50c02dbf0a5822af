"""How often the report names the right rank and cause: python -m benchmarks.diagnosis"""

import contextlib
import itertools
import sys
import tempfile
from collections import defaultdict

from tests.support.launching import Job, eventually
from torch_otel.report import detectors
from torch_otel.report.detectors import correctness
from torch_otel.report.facts import Analysis
from torch_otel.report.sources import reader

WORK_S, STEPS = 0.1, 20
STOPPING = {
    "hang": ("hang", "not_arrived"),
    "chain": ("hang", "not_arrived"),
    "mismatch": ("mismatch", "operation"),
    "dtype": ("mismatch", "dtype"),
    "raise": ("failure", "exception"),
    "kill": ("failure", "vanished"),
}


def cases():
    """The table's row, the world size, the job's arguments and the findings that are expected."""
    counter = itertools.count()

    def place():
        index = next(counter)
        size = 2 + (index + index // 3) % 3
        return size, (index // 2) % size

    for cause, share in itertools.product(
        ["data", "forward", "backward", "optimizer", "gc", "other"], [0.1, 0.1, 0.25, 0.5, 1]
    ):
        size, rank = place()
        arguments = ["--fault", cause, "--rank", rank, "--delay", share * WORK_S]
        yield f"straggler, {share:.0%} of a step", size, arguments, [("straggler", [rank], cause)]
    for cause in ("data", "forward", "backward"):
        size, rank = place()
        arguments = ["--fault", cause, "--rank", rank, "--delay", 0.02]
        yield (
            "straggler, from step 30 of 45",
            size,
            [*arguments, "--steps", 45, "--since", 30],
            [("straggler", [rank], cause)],
        )
        yield "straggler, in a subgroup", 4, [*arguments, "--pairs"], [("straggler", [rank], cause)]
    for fault, (kind, cause) in [*STOPPING.items()] * 2:
        size, rank = place()
        size, rank = (max(size, 3), max(size, 3) - 1) if fault == "chain" else (size, rank)
        yield kind, size, ["--fault", fault, "--rank", rank, "--steps", 8], [(kind, [rank], cause)]
    for _ in range(20):
        yield "healthy", place()[0], [], []


def findings(size, arguments):
    may_hang = {"hang", "chain", "mismatch"} & set(arguments)

    def is_over(job):
        if may_hang and len({s["rank"] for s in job.read().named("stall", step=5)}) == size:
            return True
        return all(process.poll() is not None for process in job.processes)

    with tempfile.TemporaryDirectory() as folder, Job(folder) as job:
        words = ["--work", WORK_S, "--steps", STEPS, *arguments]
        job.ranks("faulty_job.py", *words, ranks=size, stall_timeout=1.5)
        with contextlib.suppress(AssertionError):  # a job that times out is diagnosed as it stands
            eventually(lambda: is_over(job))
        job.kill()
        analysis = Analysis(reader.load(str(job.out)).run)
    found = [(each.kind, each.ranks, each.cause) for each in detectors.diagnose(analysis)]
    return found + [("correctness", each.ranks, each.cause) for each in correctness.find(analysis)]


def main():
    rows = defaultdict(list)
    for row, size, arguments, expected in cases():
        found = findings(size, arguments)
        rows[row].append(found == expected)
        if found != expected:
            print(f"{size} ranks, {arguments}: expected {expected}, found {found}", file=sys.stderr)
    print("| Planted | Runs | Right |\n|---|---|---|")
    for row, results in rows.items():
        print(f"| {row} | {len(results)} | {sum(results)} |")


if __name__ == "__main__":
    main()
