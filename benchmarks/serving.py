"""Whether `serve` keeps up with 1,024 ranks at 130 ms steps on one core, and how soon it tells.

python -m benchmarks.serving [RANKS]

Two ranks run on an injected clock at default settings, and the others are copies of the healthy one.
Their spans are made beforehand, and sent gzipped at the job's own pace, as a Collector would.
"""

import gzip
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.support.serving import PROTOBUF, Pair, Server, ask, widened

STEP_S, HEALTHY_STEPS, SLOW_STEPS, DELAY_S = 0.13, 700, 500, 0.03
RANKS_A_REQUEST = 64


def requests(size):
    """Each with when it is due. Also when the straggler begins, and when the stall spans are due."""
    job = Pair("wide", size, trace_first=20, trace_every=101)
    began, by_second = job.ranks[0].now, defaultdict(list)
    for step in range(HEALTHY_STEPS + SLOW_STEPS):
        late = DELAY_S * (step >= HEALTHY_STEPS)
        if step == HEALTHY_STEPS:
            slow_at = job.ranks[0].now - began
        spans = job.train(1, lambda _, late=late: late, seconds=STEP_S)
        by_second[int(job.ranks[0].now - began) + 1] += spans
    stalled_at = int(job.ranks[0].now - began) + 11
    by_second[stalled_at] += job.hang(11)
    parts = [range(at, min(at + RANKS_A_REQUEST, size)) for at in range(0, size, RANKS_A_REQUEST)]
    due = [
        (second + number / len(parts), gzip.compress(widened(spans, size, ranks), 1))
        for second, spans in sorted(by_second.items())
        for number, ranks in enumerate(parts)
        if spans
    ]
    return due, slow_at, stalled_at


def main(size):
    due, slow_at, stalled_at = requests(size)
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        pid, cores = server.processes[0].pid, sorted(os.sched_getaffinity(0))
        for thread in Path(f"/proc/{pid}/task").iterdir():
            os.sched_setaffinity(int(thread.name), cores[:1])
        began, lags, told = time.monotonic(), {}, {}

        def wait_until(second):
            while True:
                for each in server.hooked:
                    told.setdefault((each["kind"], *each["ranks"]), time.monotonic() - began)
                if time.monotonic() - began >= second:
                    return
                time.sleep(0.02)

        for second, body in due:
            wait_until(second)
            headers = {"Content_Type": PROTOBUF, "Content_Encoding": "gzip"}
            assert ask(f"{server.url}/v1/traces", body, **headers)[:2] == (200, b"")
            lags[second] = time.monotonic() - began - second
        used = sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / 100
        wait_until(stalled_at + 30)
        peak = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1000
    later = max(lag for second, lag in lags.items() if second > 60)
    print(f"{size} ranks for {stalled_at} s: {used / stalled_at:.0%} of a core, and {peak:.0f} MB.")
    print(f"At most {max(lags.values()):.1f} s behind, and {later:.1f} s after the first minute.")
    for (kind, *ranks), at in told.items():
        since = {"straggler": slow_at, "hang": stalled_at}.get(kind, 0)
        print(f"A {kind} on {ranks[:4]} was told after {at - since:.1f} s.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1024)
