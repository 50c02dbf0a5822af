"""1,024 ranks into the real backends, and a million spans into the report.

python -m benchmarks.scale [backends] [volume] [report]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from benchmarks import simulation
from tests.support.launching import eventually
from tests.support.launching import report as report_on
from tests.support.stack import Stack
from torch_otel.export import otlp_json

# Not `ru_maxrss`, which would count this process's memory as of the fork.
WITH_PEAK_MEMORY = """
from torch_otel import cli
cli.main()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def backends():
    world = simulation.World(1024, straggler=777, steps=30, trace_first=10)
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        stack.start_jaeger()
        sent = simulation.deliver(world, stack)
        stack.start_prometheus(every="5s")
        expected = world.size * world.steps
        for name in (
            "pytorch_step_duration_seconds_count",
            "pytorch_merged_step_duration_seconds_count",
        ):
            eventually(
                lambda name=name: [value for _, value in stack.query(f"sum({name})")] == [expected],
                90,
            )
        ((_, series),) = stack.query('count({pytorch_rank="5"})')
        telemetry = stack.traces("simulated")
        telemetry.assert_whole()
        largest = max(Counter(span.trace for span in telemetry.spans).values())
        print(f"{world.size} ranks sent {sent} spans, and Jaeger has {len(telemetry.spans)}.")
        print(
            f"The largest trace has {largest}. Prometheus has all {expected} steps, in {series:.0f} series a rank."
        )
        print(report_on(f"http://{stack.jaeger_ui}")["verdict"])


def volume():
    for size in (8, 16_384):
        short, long = (
            simulation.World(size, 0, steps, in_real_time=True, trace_first=0).run(5)
            for steps in (102, 1112)
        )
        traced = (encode_spans(long.spans).ByteSize() - encode_spans(short.spans).ByteSize()) / 10
        spans = (len(long.spans) - len(short.spans)) / 10
        metrics = encode_metrics(long.metrics).ByteSize()
        print(
            f"World size {size}: {traced:.0f} B a rank per 101 steps in {spans:.1f} spans, "
            f"and {metrics} B a metric export."
        )


def report():
    """Eight simulated ranks' files, repeated with new ids and step numbers."""
    world = simulation.World(8, straggler=3, steps=100, trace_every=1)
    lines = [otlp_json.encode_spans(world.run(rank).spans) for rank in range(world.size)]
    spans = [s for line in lines for s in line["resourceSpans"][0]["scopeSpans"][0]["spans"]]
    with tempfile.TemporaryDirectory() as folder:
        path, written = Path(folder, "spans.jsonl"), 0
        for goal in (250_000, 1_000_000):
            with path.open("a") as file:
                while written < goal:
                    file.writelines(
                        json.dumps(line, separators=(",", ":")) + "\n" for line in lines
                    )
                    written += len(spans)
                    _advance(spans, world.steps)
            start = time.perf_counter()
            words = [sys.executable, "-c", WITH_PEAK_MEMORY, "report", "--json", path]
            *printed, peak = subprocess.check_output(words, text=True).splitlines()
            summary, peak = json.loads("".join(printed)), int(peak) / 1000
            print(
                f"{summary['spans']} spans ({path.stat().st_size / 1e6:.0f} MB): {time.perf_counter() - start:.1f} s,"
                f" {peak:.0f} MB. {summary['verdict']}"
            )
        start = time.perf_counter()
        with path.open("rb") as file:
            for line in file:
                json.loads(line)
        print(f"Python's JSON parser alone takes {time.perf_counter() - start:.1f} s on that file.")


def _advance(spans, steps):
    shifts = {"pytorch.step.number": steps, "pytorch.history.step": steps}
    shifts["pytorch.collective.sequence"] = steps * simulation.BUCKETS
    for span in spans:
        span["traceId"] = f"{int(span['traceId'], 16) + 1:032x}"
        for pair in span["attributes"]:
            if pair["key"] in shifts:
                for value in pair["value"].get("arrayValue", {}).get("values", [pair["value"]]):
                    value["intValue"] = str(int(value["intValue"]) + shifts[pair["key"]])


if __name__ == "__main__":
    for part in (backends, volume, report):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
