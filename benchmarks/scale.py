"""1,024 ranks into the real backends.

python -m benchmarks.scale [backends] [volume]
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from benchmarks import simulation
from tests.support.launching import eventually
from tests.support.launching import report as report_on
from tests.support.stack import Stack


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


if __name__ == "__main__":
    for part in (backends, volume):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
