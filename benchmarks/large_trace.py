"""The report's time and memory on a profiler's trace of 1 GB: python -m benchmarks.large_trace"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import other_tools

BYTES = 10**9


def write(path):
    """Its events are about half as long as real ones, so there are more of them."""
    events = json.loads(other_tools.trace(steps=200))["traceEvents"]
    length = events[-1]["ts"] + events[-1]["dur"] - events[0]["ts"]
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [{}')
        while file.tell() < BYTES:
            file.write("," + json.dumps(events)[1:-1])
            for event in events:
                event["ts"] += length
                if "correlation" in event["args"]:
                    event["args"]["correlation"] += len(events)
        file.write("]}")


with tempfile.TemporaryDirectory() as folder:
    write(path := Path(folder, "large.json"))
    began = time.monotonic()
    command = [sys.executable, "-m", "torch_otel", "report", "--json", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as report:
        steps = json.load(report.stdout)["steps"]
        usage = os.wait4(report.pid, 0)[2]
    print(f"{steps} steps in {time.monotonic() - began:.0f} s, {usage.ru_maxrss / 1024:.0f} MB")
