"""A bare and an instrumented job take turns, a step each, so that they share the machine's moods.

The one that isn't stepping is stopped, or our threads would do their work on the other's time.
"""

import contextlib
import math
import signal
import statistics
import subprocess
import sys
import tempfile
import time

from tests.support.launching import ROOT, environment

LAUNCHES, WARM_UP, STEPS = 8, 30, 202
STUDENTS_T = 2.365  # for 95%, with 8 launches


class TurnTakingJob(contextlib.ExitStack):
    def __init__(self, module, kind, *words, **settings):
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.ranks = [
            self.enter_context(
                subprocess.Popen(
                    [
                        sys.executable,
                        "-m",
                        f"benchmarks.{module}",
                        kind,
                        f"file://{folder}/store",
                        *words,
                    ],
                    env=environment(folder, RANK=rank, WORLD_SIZE=2, **settings),
                    cwd=ROOT,
                    start_new_session=True,  # a stopped process gets SIGHUP if its shell exits
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                )
            )
            for rank in range(2)
        ]
        for rank in self.ranks:
            self.callback(rank.kill)

    def step(self):
        """Returns its wall time, and leaves in `cpu` all that a rank has used so far."""
        start = time.perf_counter()
        for rank in self.ranks:
            rank.send_signal(signal.SIGCONT)
            rank.stdin.write(b"\n")
        self.cpu = statistics.fmean(float(rank.stdout.readline()) for rank in self.ranks)
        for rank in self.ranks:
            rank.send_signal(signal.SIGSTOP)
        return time.perf_counter() - start


def one_launch(kinds):
    """Mean step times by kind."""
    with (
        TurnTakingJob("transformer", kinds[0]) as first,
        TurnTakingJob("transformer", kinds[1]) as second,
    ):
        turns = [(first.step(), second.step()) for _ in range(WARM_UP + STEPS)][WARM_UP:]
    return dict(zip(kinds, map(statistics.fmean, zip(*turns, strict=True)), strict=True))


def step_time(kind="instrumented"):
    orders = [("bare", kind), (kind, "bare")] * (LAUNCHES // 2)
    launches = [one_launch(kinds) for kinds in orders]
    changes = [times[kind] / times["bare"] - 1 for times in launches]
    margin = STUDENTS_T * statistics.stdev(changes) / math.sqrt(LAUNCHES)
    print(
        f"Step time of {statistics.fmean(times['bare'] for times in launches) * 1e3:.0f} ms, {kind}: "
        f"{statistics.fmean(changes):+.2%} +- {margin:.2%} (95%, {LAUNCHES} launches)"
    )


def step_time_floor():
    step_time("floor")
