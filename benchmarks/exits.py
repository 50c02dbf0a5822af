"""Exit with work in flight, with and without us: python -m benchmarks.exits [RUNS]"""

import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.launching import Job

SCRIPT = Path(__file__).with_name("exiting_job.py")


def outcome(instrumented, destroy, lag):
    with tempfile.TemporaryDirectory() as folder, Job(folder) as job:
        job.ranks(SCRIPT, lag, *["destroy"] * destroy, launcher=instrumented)
        try:
            job.wait(succeeds=False, faults=True, seconds=20)
        except subprocess.TimeoutExpired:
            return "hung"
        return "aborted" if any(job.statuses) else "clean"


def main(runs):
    for destroy in (False, True):
        outcomes = {False: Counter(), True: Counter()}
        for run in range(runs):
            lag = random.Random(run).uniform(0, 2)  # past our wait, into the shutdown
            for instrumented, counts in outcomes.items():
                counts[outcome(instrumented, destroy, lag)] += 1
        for instrumented, counts in outcomes.items():
            print(f"destroy_process_group={destroy}, torch-otel={instrumented}: {dict(counts)}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
