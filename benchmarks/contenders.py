"""Ways to observe a collective. Run as a worker: each line in is a round, each line out its CPU."""

import collections
import functools
import logging
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import wrapt
from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.instrumentation.pytorch import PyTorchInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import (
    InMemoryMetricReader,
    MetricExporter,
    PeriodicExportingMetricReader,
)
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from torch.distributed import c10d_logger
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the no-op backend)

import torch_otel

MODEL = torch.nn.Linear(1, 1)


class EncodedSpans(SpanExporter):
    """All that OTLP export does but the network."""

    def export(self, spans):
        encode_spans(spans).SerializeToString()


class EncodedMetrics(MetricExporter):
    def export(self, metrics_data, timeout_millis=0, **options):
        encode_metrics(metrics_data).SerializeToString()

    def force_flush(self, timeout_millis=0):
        return True

    def shutdown(self, timeout_millis=0, **options):
        pass


def providers(queue=None):
    tracing = TracerProvider()
    tracing.add_span_processor(BatchSpanProcessor(EncodedSpans(), max_queue_size=queue))
    return tracing, MeterProvider([PeriodicExportingMetricReader(EncodedMetrics())])


# Each contender installs itself, and returns how to run a round under it.


def bare():
    return lambda work: work()


def wait_counter_decorator():
    dist.all_reduce = c10d_logger._time_logger(dist.all_reduce)
    return bare()


def log_building_timer():
    original, logger = dist.all_reduce, logging.getLogger("timer")

    @functools.wraps(original)
    def timed(*args, **kwargs):
        start = time.time_ns()
        result = original(*args, **kwargs)
        message = c10d_logger._get_msg_dict("all_reduce", *args, **kwargs)
        logger.debug({**message, "time_spent": f"{time.time_ns() - start}ns"})
        return result

    dist.all_reduce = timed
    return bare()


def textbook():
    tracing, metering = providers(queue=1_000_000)  # or it would be cheap by dropping spans
    tracer, histogram = (
        tracing.get_tracer("textbook"),
        metering.get_meter("textbook").create_histogram("duration"),
    )

    def traced(original, instance, args, kwargs):
        labels = {
            "operation": "all_reduce",
            "group": "0",
            "origin": "other",
            "run": "run",
            "rank": 0,
        }
        details = {**labels, "size": args[0].nbytes, "dtype": str(args[0].dtype)}
        with tracer.start_as_current_span("all_reduce", attributes=details):
            start = time.perf_counter()
            result = original(*args, **kwargs)
            histogram.record(time.perf_counter() - start, labels)
        return result

    wrapt.wrap_function_wrapper(dist, "all_reduce", traced)
    return lambda work: (work(), tracing.force_flush(), metering.force_flush())


def lean_textbook():
    """Its labels are made once, and its metrics are never encoded."""
    tracing, _ = providers(queue=1_000_000)
    tracer, meter = (
        tracing.get_tracer("lean"),
        MeterProvider([InMemoryMetricReader()]).get_meter("lean"),
    )
    histogram = meter.create_histogram("duration")
    labels = {"operation": "all_reduce", "group": "0", "backend": "fake", "rank": 0}

    def traced(original, instance, args, kwargs):
        with tracer.start_as_current_span(
            "all_reduce", attributes=labels | {"size": args[0].nbytes}
        ):
            start = time.perf_counter()
            result = original(*args, **kwargs)
            histogram.record(time.perf_counter() - start, labels)
        return result

    wrapt.wrap_function_wrapper(dist, "all_reduce", traced)
    return lambda work: (work(), tracing.force_flush())


def empty_hooks():
    """The floor for the hook tap."""
    dist.group.WORLD.register_pre_hook(1, lambda args: None)
    dist.group.WORLD.register_post_hook(1, lambda args: None)
    return bare()


def noting_hooks():
    """The least that times a call to its completion and learns its size. It exports nothing."""
    notes = collections.deque(maxlen=1000)

    def before(args):
        notes.append((args.name, args.input_tensors[0].nbytes, args.async_op, time.perf_counter()))

    def after(args):
        future = args.work.get_future()
        notes.append((future.done() and future.value() is None, time.perf_counter()))

    dist.group.WORLD.register_pre_hook(1, before)
    dist.group.WORLD.register_post_hook(1, after)
    return bare()


def profiler():
    def run(work):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            work()
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            profile.export_chrome_trace(file.name)

    return run


def ours(tap):
    tracing, metering = providers()
    PyTorchInstrumentor().instrument(tracer_provider=tracing, meter_provider=metering, tap=tap)
    return lambda work: (work(), torch_otel.flush())


def torchtel():
    """It sees steps and no collectives."""
    import torchtel

    tracing, metering = providers(queue=1_000_000)
    trace.set_tracer_provider(tracing)
    metrics.set_meter_provider(metering)
    torchtel.PyTorchInstrumentor().instrument(model=MODEL)
    return lambda work: (work(), tracing.force_flush(), metering.force_flush())


CONTENDERS = {
    "bare torch": bare,
    "empty hooks": empty_hooks,
    "hooks that only take notes": noting_hooks,
    "torch's wait-counter decorator": wait_counter_decorator,
    "log-building timer decorator": log_building_timer,
    "textbook": textbook,
    "torch.profiler with export": profiler,
    "torch-otel, hook tap": functools.partial(ours, "hooks"),
    "torch-otel, dispatcher tap": functools.partial(ours, "dispatcher"),
}


def main(name, world_size, collectives_a_step, loop):
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=world_size, store=dist.HashStore())
    run = {**CONTENDERS, "torchtel": torchtel, "lean textbook": lean_textbook}[name]()
    tensor, optimizer = torch.ones(256), torch.optim.SGD(MODEL.parameters(), lr=0.0)

    def work(steps):
        whole = loop == "whole"
        for batch in torch.utils.data.DataLoader(torch.ones(steps, 1)) if whole else range(steps):
            if whole:
                MODEL(batch).sum().backward()
            for _ in range(collectives_a_step):
                dist.all_reduce(tensor)
            optimizer.step()

    for line in sys.stdin:
        steps, start = int(line), time.process_time()
        run(functools.partial(work, steps))
        print((time.process_time() - start) / steps, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
