"""The core with no torch, no threads and no waiting: a clock moved by hand, and named threads."""

import contextlib

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from tests.support.blocks import column_of
from torch_otel.capture import guard
from torch_otel.capture.hooks.communication import Communication
from torch_otel.capture.hooks.graphs import Graphs
from torch_otel.capture.hooks.loop import Loop
from torch_otel.capture.hooks.operations import Operation
from torch_otel.capture.recorder import Recorder
from torch_otel.capture.steps.machine import StepMachine
from torch_otel.capture.steps.threads import Threads
from torch_otel.model import names, records
from torch_otel.model.clock import Clock
from torch_otel.model.identity import Identity
from torch_otel.model.settings import Settings
from torch_otel.process.processor import Processor
from torch_otel.process.spans.writer import SpanWriter

_RESOURCE = Resource({"service.name": "train"})


class Rig:
    """One rank. Each action takes the seconds that it is given, on the thread chosen with `on`."""

    def __init__(self, world_size=2, sampler=None, *, rank=0, run="attempt", name=None, **settings):
        guard.reset()
        self.now, self.epoch_ns = 1000.0, 1_700_000_000 * 10**9
        clock = Clock(lambda: self.now, lambda: self.epoch_ns + int(self.now * 1e9))
        identity = Identity(
            run, name, rank=rank, world_size=world_size, host=f"node{rank}", agreed=True
        )
        self.recorder = Recorder(Settings(**settings), identity, clock)
        self.threads = Threads(self.recorder)
        self.communication = Communication(self.recorder, self.threads)
        self.graphs = Graphs(self.recorder, self.threads, self.communication)
        self.loop = Loop(self.recorder, self.threads, self.graphs)
        self.writer = SpanWriter(TracerProvider(sampler, _RESOURCE, shutdown_on_exit=False), clock)
        self.processor = Processor(self.recorder, self.writer)
        self.world = self.group("0", range(world_size))
        self.machines = {}
        self.on("main")

    def on(self, name):
        if name not in self.machines:
            thread = records.Thread(len(self.machines) + 1, name, is_main=name == "main")
            self.machines[name] = StepMachine(
                thread, self.recorder, self.threads.numbering, self.threads._prefetched
            )
        self.threads.local.steps = self.machines[name]
        return self

    def end_thread(self, name):
        del self.machines[name]
        return self.on("main")

    def group(self, name, ranks):
        return self.communication.new_group(records.Group(name, name, ranks, "gloo"))

    # What a job does

    def spend(self, seconds):
        self.now += seconds
        return self

    def fetch(self, loader, seconds=0.01, samples=4, error=None, **options):
        start = self.loop.begin_fetch()
        self.spend(seconds).loop.end_fetch(loader, start, error, samples, **options)
        return self

    @contextlib.contextmanager
    def phase(self, name, seconds=0.0):
        began = self.loop.enter(name)
        self.spend(seconds)
        yield
        if began:
            self.loop.leave(began)

    def backward(self, seconds=0.05, *, reduces=False, waiting=0.0):
        with self.phase("backward", seconds):
            if reduces or waiting:
                self.all_reduce(waiting)
        return self

    def make(self, *optimizers):
        for optimizer in optimizers:
            self.loop.optimizer_made(optimizer)
        return self

    def update(self, optimizer="main", seconds=0.01):
        self.loop.enter_optimizer(1)
        self.spend(seconds).loop.leave_optimizer(1, optimizer)
        return self

    def train(self, steps=1, optimizer="main", *, reduces=True, waiting=0.0):
        for _ in range(steps):
            self.spend(0.03).backward(reduces=reduces, waiting=waiting).update(optimizer)
        return self

    def issue(self, group=None, *, blocking=True):
        request = records.Request("all_reduce", 4)
        return self.communication.issue(request, group or self.world, blocking=blocking)

    def all_reduce(self, seconds=0.0, group=None):
        issued = self.issue(group)
        self.spend(seconds).communication.completed(issued)
        return self

    def begin_save(self):
        return Operation(self.recorder, self.threads.here(), names.CHECKPOINT_SAVE, {})

    def save(self, seconds):
        operation = self.begin_save()
        self.spend(seconds)
        operation.finish(None)
        return self

    # What comes out

    def ended_steps(self):
        """The records that no turn has taken yet."""
        return [each for each in self.recorder.tape.entries if type(each) is records.StepEnded]

    def turn(self, after=0.0):
        self.spend(after).processor.turn()
        assert not guard.errors
        return self

    def finish(self):
        self.processor.exit(None, {})
        assert not guard.errors
        return self

    def spans(self, name):
        return [span for span in self.processor.traces.outbox if span.name == name]

    def column(self, name):
        spans = self.processor.traces.outbox
        blocks = [text for span in spans for text in span.attributes.get(names.STEP_BLOCKS, ())]
        return column_of(blocks, name)

    def anchors(self):
        """The sequence number of each step's last collective, by the step's number."""
        return dict(zip(self.column("step"), self.column("sequence"), strict=True))
