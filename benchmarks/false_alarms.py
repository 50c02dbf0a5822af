"""How often a healthy run gets a verdict, and the smallest straggler that is found, on real noise.

python -m benchmarks.false_alarms [SEED]
python -m benchmarks.false_alarms record    # makes benchmarks/noise anew, in about ten minutes

Each recording has both ranks' rows of a healthy job, on a quiet host or a busy one. A run of any size
is made from one: each rank takes stretches of 500 steps from anywhere in it, and waits for the slowest.
"""

import lzma
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np

from tests.support.blocks import rows_of
from tests.support.building import Builder
from torch_otel.model import names, step_table
from torch_otel.report import detectors
from torch_otel.report.facts import Analysis

NOISE = Path(__file__).with_name("noise")
COLUMNS = (*names.CAUSES, "preparing", "queued")
STEPS, RANKS, STRETCH = (20, 200, 2000, 20_000), (2, 8, 64), 500
NEIGHBOUR = """
import random, time
while True:
    until = time.monotonic() + random.expovariate(1 / 0.5)
    while time.monotonic() < until: pass
    time.sleep(random.expovariate(1 / 0.5))
"""


def record():
    NOISE.mkdir(exist_ok=True)
    for work, host in product(("sleep", "matmul"), ("quiet", "busy")):
        neighbours = [
            subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) for _ in range(3 * (host == "busy"))
        ]
        with tempfile.TemporaryDirectory() as out:
            job = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
            job += [Path(__file__).with_name("noisy_job.py"), work, "3000"]
            try:
                subprocess.run(
                    [sys.executable, "-m", "torch_otel", "run", "--out", out, "--", *job],
                    check=True,
                )
            finally:
                for each in neighbours:
                    each.kill()
            rows = b"".join(path.read_bytes() for path in sorted(Path(out).glob("*/*.steps.*")))
        (NOISE / f"{work}-{host}.ndjson.xz").write_bytes(lzma.compress(rows))


def recording(path):
    """Microseconds by `[rank, step, column]`, without warm-up."""
    rows = [
        row
        for line in lzma.decompress(path.read_bytes()).splitlines()
        for row in rows_of(line)
        if row["step"] > 2
    ]
    return np.array(
        [[[r.get(c, 0) for c in COLUMNS] for r in rows if r["rank"] == n] for n in (0, 1)]
    )


def drawn(noise, steps, size, chance):
    """By `[rank, step, column]`."""
    starts = chance.integers(noise.shape[1], size=(size, -(-steps // STRETCH), 1))
    at = (starts + np.arange(STRETCH)).reshape(size, -1)[:, :steps] % noise.shape[1]
    return noise[chance.integers(2, size=(size, 1)), at]


def judged(times):
    """Its findings and bottlenecks. Each rank has a host with a core to spare."""
    size, steps, _ = times.shape
    own = times[..., : len(names.CAUSES)].sum(2)
    job = Builder(size)
    host = {
        names.RUN_THREADS: 1,
        names.RUN_CORES: "0,1",
        names.RUN_CPU_QUEUED: 0,
        names.RUN_DURATION: 1,
    }
    for rank in range(size):
        job.span(names.RANK_EXIT, rank, {**host, names.WORLD_SIZE: size, names.HOST: str(rank)})
    run = job.analysis().run
    for rank in range(size):
        columns = dict(zip(COLUMNS, times[rank].T.tolist(), strict=True))
        columns |= {"step": list(range(steps)), "waiting": (own.max(0) - own[rank]).tolist()}
        run.add_block(rank, step_table.from_object({"format": names.FORMAT_VERSION, **columns}))
    run.settle()
    findings = detectors.diagnose(analysis := Analysis(run))
    return findings, detectors.bottlenecks(analysis, findings)


def false_alarms(recordings, chance, repeats=10):
    print(f"Of {repeats * len(recordings)} drawn runs each:")
    causes = Counter()
    for steps in STEPS:
        cells = []
        for size in RANKS:
            blamed = others = 0
            for (name, noise), _ in product(recordings.items(), range(repeats)):
                findings, bottlenecks = judged(drawn(noise, steps, size, chance))
                found = [each.cause for each in bottlenecks] + ["straggler"] * bool(findings)
                causes.update((name, cause) for cause in found)
                blamed += bool(findings)
                others += any(each.cause != "cpu_contention" for each in bottlenecks)
            cells.append(f"{size} ranks: {blamed}, {others}")
        print(f"  {steps} steps. {'; '.join(cells)}")
    print(f"  {dict(causes)}")


def as_recorded(recordings, chance):
    print("Healthy runs with a straggler, and with another bottleneck than cpu_contention.")
    for steps in STEPS[:3]:
        runs = [
            noise[:, at : at + steps]
            for noise in recordings.values()
            for at in range(0, noise.shape[1] - steps, steps)
        ]
        verdicts = [judged(run) for run in runs]
        blamed = sum(bool(findings) for findings, _ in verdicts)
        others = sum(any(each.cause != "cpu_contention" for each in found) for _, found in verdicts)
        print(f"As recorded, {len(runs)} runs of {steps} steps: {blamed}, {others}")


def smallest(recordings, chance):
    print("The smallest steady delay that is found in 9 of 10 runs of 8 ranks:")
    for name, noise in recordings.items():
        step, cells = np.median(noise[..., : len(names.CAUSES)].sum(2)), []
        for steps in (5, 10, 20, 200, 2000):
            for ms in (5.5, 6, 7, 8, 10, 15, 20, 30, 50, 100, 200, 500):
                found = 0
                for _ in range(10):
                    times = drawn(noise, steps, 8, chance)
                    times[3, :, 0] += int(ms * 1000)
                    found += any(3 in each.ranks for each in judged(times)[0])
                if found >= 9:
                    break
            cells.append(f"{steps} steps: {ms} ms" if found >= 9 else f"{steps} steps: none")
        print(f"  {name}, whose steps take {step / 1000:.0f} ms. {'; '.join(cells)}")


if __name__ == "__main__":
    if sys.argv[1:] == ["record"]:
        record()
    else:
        found = {path.name.partition(".")[0]: recording(path) for path in sorted(NOISE.iterdir())}
        for measure in (as_recorded, false_alarms, smallest):
            measure(found, np.random.default_rng(int(sys.argv[1]) if sys.argv[1:] else 0))
