"""A large job's telemetry with no job: a made-up tape goes through our real span and metric code."""

import random
import time
from typing import NamedTuple

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from torch_otel.capture.recorder import Recorder
from torch_otel.capture.tape import Sites
from torch_otel.model import records
from torch_otel.model.clock import SYSTEM_CLOCK, Clock
from torch_otel.model.identity import Identity
from torch_otel.model.settings import Settings
from torch_otel.model.sites import STEP, CallSite, Issued, SpentSite, WorkSite
from torch_otel.process.worker import Worker

MAIN = records.Thread(1, "MainThread", is_main=True)
BUCKETS, STEP_S, DELAY_S = 4, 0.13, 0.03


class Exported(NamedTuple):
    spans: list
    metrics: object


class World:
    """DDP, in which `straggler` is late with its data."""

    def __init__(self, size, straggler, steps, *, in_real_time=False, **settings):
        """`in_real_time` gives our thread a turn for each simulated second, as a job would."""
        self.in_real_time = in_real_time
        self.size, self.straggler, self.steps = size, straggler, steps
        self.settings = Settings(**settings)
        self.began = time.perf_counter()

    def run(self, rank):
        resource = Resource.create(
            {"service.name": "simulated", "service.instance.id": f"rank-{rank}"}
        )
        spans, metrics = InMemorySpanExporter(), InMemoryMetricReader()
        tracing = TracerProvider(resource=resource, shutdown_on_exit=False)
        tracing.add_span_processor(SimpleSpanProcessor(spans))
        metering = MeterProvider([metrics], resource, shutdown_on_exit=False)
        identity = Identity(
            "simulated", None, rank, self.size, rank % 8, f"node{rank // 8}", agreed=True
        )
        elapsed = [0.0]
        clock = Clock(lambda: self.began + elapsed[0], time.time_ns)
        recorder = Recorder(self.settings, identity, clock if self.in_real_time else SYSTEM_CLOCK)
        worker = Worker(recorder, tracing, metering)
        worker.start()
        group, noise = records.Group("0", "0", range(self.size), "gloo"), random.Random(rank)
        sites = Sites(MAIN)
        for number in range(self.steps):
            for entry in self._step(number, sites, group, noise, late=rank == self.straggler):
                recorder.tape.write(*entry)
            if self.in_real_time and number % 8 == 7:
                elapsed[0] = (number + 1) * STEP_S
                worker.turn()
        worker.turn(everything=True)
        collected = metrics.get_metrics_data()
        worker.exit(None, {})
        assert worker.drain(lambda: 60, metrics_too=False)
        worker.stop()
        return Exported(list(spans.get_finished_spans()), collected)

    def _step(self, number, sites, group, noise, late):
        start = self.began + number * STEP_S
        forward = start + 0.01 + DELAY_S * late + noise.uniform(0, 0.002)
        backward, reduced, end = forward + 0.03, start + 0.12, start + STEP_S - 0.001
        yield sites[SpentSite, "phase", "data"], forward, start
        yield sites[SpentSite, "phase", "forward"], backward, forward
        yield sites[SpentSite, "phase", "backward"], reduced, backward
        request, calls = records.Request("all_reduce", 25 * 2**20, "float32", origin="ddp"), []
        call, wait = sites[CallSite, request, group], sites[WorkSite, "wait", "wait"]
        for bucket in range(1, BUCKETS + 1):
            sequence, issued = number * BUCKETS + bucket, backward + 0.01 * bucket
            calls.append(Issued(call, issued, sequence))
            yield call, issued, 0.0, sequence
            yield call, reduced - 0.001 * (BUCKETS - bucket), issued, sequence
        yield wait, issued, 0.0, calls
        yield wait, reduced, issued
        yield sites[SpentSite, "phase", "optimizer"], end, reduced
        yield (
            STEP,
            end,
            start,
            records.StepEnded(number, start, end, MAIN, items={}, inferred_samples=32),
        )


def deliver(world, stack):
    """Through a node's agent and the gateway. Returns the count of spans that were sent."""
    from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    gateway = stack.start_collector("collector.yaml", "scale/gateway.yaml")["grpc"]
    agent = stack.start_collector(
        "scale/agent.yaml", GATEWAY_ENDPOINT=gateway.removeprefix("http://")
    )["grpc"]
    to_traces, to_metrics = (
        OTLPSpanExporter(agent, timeout=60),
        OTLPMetricExporter(agent, timeout=60),
    )
    sent = 0
    for rank in range(world.size):
        spans, metrics = world.run(rank)
        results = [to_traces.export(spans), to_metrics.export(metrics), to_metrics.export(metrics)]
        assert {result.name for result in results} == {"SUCCESS"}
        sent += len(spans)
    return sent
