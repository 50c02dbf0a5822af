"""How far `watch` is behind a job that traces no step: python -m benchmarks.watching"""

import re
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from tests.support.launching import TORCH_OTEL, Job, environment
from tests.support.stack import Stack

STEPS = 1800  # a minute and a half, since some figures are sent more often in the first minute


def delays(job, source, **settings):
    """The age of the step on the screen, at the moments before a newer one replaces it."""
    words = [TORCH_OTEL, "watch", source]
    with subprocess.Popen(words, env=environment(), stdout=subprocess.PIPE, text=True) as watcher:
        job.ranks(
            "compared_job.py",
            *("--steps", STEPS),
            forked=False,
            trace_first=0,
            trace_every=0,
            **settings,
        )
        shown = [
            (time.time(), int(step[1]))
            for line in watcher.stdout
            if (step := re.search(r"step ([1-9]\d*)", line.replace(",", "")))
        ]
    ends = job.wait().results("ends")[0]
    return [replaced - ends[step - 1] for (_, step), (replaced, _) in pairwise(shown)]


def main():
    print("| Source | Median | Worst |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        stack.start_jaeger()
        to_collector = {
            "OTEL_TRACES_EXPORTER": "otlp",
            "OTEL_EXPORTER_OTLP_ENDPOINT": stack.start_collector()["grpc"],
        }
        for name in ("A folder", "Jaeger"):
            with Job(Path(folder, name)) as job:
                job.out.mkdir()
                if name == "Jaeger":
                    found = delays(job, f"http://{stack.jaeger_ui}", **to_collector)
                else:
                    found = delays(job, job.out)
            print(f"| {name} | {median(found):.1f} s | {max(found):.1f} s |", flush=True)


if __name__ == "__main__":
    main()
