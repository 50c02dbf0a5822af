"""What torch-otel costs a job: python -m benchmarks.overhead [PART...]"""

import contextlib
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import timeit
import venv
from pathlib import Path

from benchmarks.rivals import deep_fsdp, traceml
from benchmarks.step_time import step_time, step_time_floor
from tests.support.launching import ROOT, environment, free_port
from tests.support.stack import Stack

ROUNDS, COLLECTIVES = 41, 50
STEPS_A_ROUND = 101  # one traced step, at the default rate


def per_step(entrants, rounds=ROUNDS):
    """CPU seconds a step, by round. Workers take turns, so that they share the machine's moods."""
    with contextlib.ExitStack() as stack:
        options = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
        }
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    module("contenders", *each), env=environment(), cwd=ROOT, text=True, **options
                )
            )
            for each in entrants
        ]

        def one_round(worker):
            print(STEPS_A_ROUND, file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        _, *costs = ([one_round(worker) for worker in workers] for _ in range(rounds + 1))
    return list(zip(*costs, strict=True))


def added_over_bare(names, collectives, loop="whole", rounds=ROUNDS):
    """Microseconds a step, by name and round."""
    bare, *rest = per_step(
        [(name, 8, collectives, loop) for name in ["bare torch", *names]], rounds
    )
    return {
        name: [(cost - base) * 1e6 for cost, base in zip(costs, bare, strict=True)]
        for name, costs in zip(names, rest, strict=True)
    }


def print_shares(added, textbook):
    for name, costs in added.items():
        low, cost, high = (each / COLLECTIVES for each in statistics.quantiles(costs))
        share = statistics.median(costs) / statistics.median(added[textbook])
        print(f"  {name:32} {cost:6.1f} us ({low:.1f} to {high:.1f})  {share:.3f} of {textbook}")


def collectives():
    from benchmarks.contenders import CONTENDERS

    print(
        f"Added CPU per collective, at {COLLECTIVES} a step, the step's own included (median, quartiles):"
    )
    print_shares(added_over_bare(list(CONTENDERS)[1:], COLLECTIVES), "textbook")


def lean():
    print("The same, in a step with no loader or backward pass:")
    names = ["empty hooks", "torch-otel, hook tap", "lean textbook"]
    print_shares(added_over_bare(names, COLLECTIVES, "lean"), "lean textbook")


def steps():
    print("Added CPU per step, with no collective:")
    for name, costs in added_over_bare(["torchtel", "torch-otel, hook tap"], 0).items():
        low, cost, high = statistics.quantiles(costs)
        print(f"  {name:32} {cost:6.0f} us ({low:.0f} to {high:.0f})")


def thousand():
    (costs,) = added_over_bare(["torch-otel, hook tap"], 1000, rounds=9).values()
    print(f"Added CPU in a step of 1,000 collectives: {statistics.median(costs) / 1e3:.1f} ms")


def delays(launches=3, steps=21_000):
    """Our thread holds the GIL as it works, so a few steps wait for it."""
    walls = {"bare": [], "ours": []}
    for name in [*walls] * launches:
        options = {"env": environment(), "cwd": ROOT, "capture_output": True, "text": True}
        job = subprocess.run(
            module("tiny_step", name, "--delays"), input=f"{steps}\n", check=True, **options
        )
        walls[name] += map(float, job.stdout.splitlines()[-1].split())
    bare, ours = (statistics.quantiles(each, n=1000) for each in walls.values())
    for label, at in (("median", 499), ("99th percentile", 989), ("99.9th percentile", 998)):
        print(
            f"A tiny step's {label}: {(ours[at] - bare[at]) * 1e3:+.2f} ms over {bare[at] * 1e3:.2f} ms"
        )


def histograms():
    """Why `sdk_internals.record_many` exists."""
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    from torch_otel.process import sdk_internals

    histogram = MeterProvider([InMemoryMetricReader()]).get_meter("m").create_histogram("h")
    labels, values = dict.fromkeys("abcde", "label"), [n % 97 / 1000 for n in range(2000)]
    each, bulk = (
        min(timeit.repeat(record, number=1, repeat=15)) / len(values) * 1e6
        for record in (
            lambda: [histogram.record(value, labels) for value in values],
            lambda: sdk_internals.record_many(histogram, values, labels),
        )
    )
    print(f"A value in a histogram: {each:.2f} us by the public API, {bulk:.2f} us in bulk")


def tiny_step(rounds=100):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(module("tiny_step", name), env=environment(), **options)
            )
            for name in ("bare", "ours")
        ]
        used = dict.fromkeys(workers, 0.0)
        for worker in workers * rounds:
            print(STEPS_A_ROUND, file=worker.stdin, flush=True)
            used[worker] += float(worker.stdout.readline()) / rounds / STEPS_A_ROUND * 1e6
        said = float(workers[1].communicate()[0]) * 1e6
    bare, ours = used.values()
    print(
        f"A tiny DDP step of {bare:.0f} us: {ours - bare:.0f} us added, which is "
        f"{ours / bare - 1:.2f} of it. The report says {said:.0f} us."
    )


def world_size():
    sizes = (8, 16_384)
    for size, costs in zip(
        sizes,
        per_step([("torch-otel, hook tap", n, COLLECTIVES, "whole") for n in sizes]),
        strict=True,
    ):
        cost = statistics.median(costs) * 1e6 / COLLECTIVES
        print(f"CPU per collective, torch's included, at world size {size}: {cost:.1f} us")


def memory():
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        stack.start_jaeger()
        endpoints = {
            "up": stack.start_collector()["grpc"],
            "down": f"http://127.0.0.1:{free_port()}",
        }
        for state, endpoint in endpoints.items():
            variables = environment(OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
            job = subprocess.run(
                module("long_job", "normal", 100_000),
                env=variables,
                cwd=ROOT,
                capture_output=True,
                text=True,
            )
            first, *_, last, ended_at = (line.split()[0] for line in job.stdout.splitlines())
            early, late, ended_at = map(float, (first, last, ended_at))
            print(
                f"Memory from step 10,000 to 100,000, collector {state}: {(late - early) / 1e6:+.1f} MB;"
                f" exit took {time.time() - ended_at:.1f} s"
            )


def start_up():
    """Against an environment that is this one without our package."""
    launch = "from opentelemetry.instrumentation.auto_instrumentation import run; run()"
    with tempfile.TemporaryDirectory() as folder:
        times = {Path(folder, name, "bin", "python"): [] for name in ("without", "with")}
        for python in times:
            venv.create(python.parents[1], symlinks=True)
            (site,) = python.parents[1].glob("lib/*/site-packages")
            for entry in Path(sysconfig.get_path("purelib")).iterdir():
                if python.parents[1].name == "with" or "instrumentation_pytorch" not in entry.name:
                    os.symlink(entry, site / entry.name)
        for _ in range(61):
            for python, taken in times.items():
                start = time.perf_counter()
                subprocess.run(
                    [python, "-c", launch, python, "-c", "pass"], env=environment(), check=True
                )
                taken.append(time.perf_counter() - start)
    without, with_us = times.values()
    added = statistics.median(b - a for a, b in zip(without, with_us, strict=True))
    print(
        f"Launcher start-up: {added * 1e3:+.0f} ms over its own {statistics.median(without) * 1e3:.0f} ms"
    )


def wait_counter():
    setup = (
        "from torch_otel import wait_counter; bare = lambda: None; timed = wait_counter('x')(bare)"
    )
    bare, decorated, block = (
        min(timeit.repeat(code, setup, number=200_000, repeat=5)) / 200_000 * 1e6
        for code in ("bare()", "timed()", "with wait_counter('x'): pass")
    )
    print(f"wait_counter: {decorated - bare:.2f} us as a decorator, {block:.2f} us as a block")


def module(name, *arguments):
    return [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]


PARTS = [
    collectives,
    lean,
    steps,
    thousand,
    tiny_step,
    delays,
    histograms,
    world_size,
    step_time,
    step_time_floor,
    deep_fsdp,
    traceml,
]
PARTS += [memory, start_up, wait_counter]

if __name__ == "__main__":
    by_name = {part.__name__: part for part in PARTS}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"no part {unknown.pop()}; the parts are {', '.join(by_name)}")
    for name in sys.argv[1:] or by_name:
        by_name[name]()
