"""Runs of any length, from the product's own code on a clock that is moved by hand."""

import random

import numpy as np
from opentelemetry.sdk.trace import SpanProcessor

from tests.support.rig import Rig
from torch_otel.export import files, sending
from torch_otel.model.settings import Settings


class SteppingRank(Rig, SpanProcessor):
    """A rank of DDP. Its spans are in `batches`, with the time of each turn."""

    def __init__(self, size, rank, **settings):
        super().__init__(size, rank=rank, **settings)
        self.batches, self._batch = [], []
        self.writer.provider.add_span_processor(self)
        self._loader, self._turned_at = self.loop.new_loader_pass(), self.now
        self._noise = random.Random(rank)
        self.make("main")

    def on_end(self, span):
        self._batch.append(span)

    def step(self, seconds=0.1, data=0.0, waiting=0.0):
        """`data` and `waiting` add to `seconds`. So does a little noise in every part, 1 ms in all."""
        noise = [self._noise.random() / 3000 for _ in range(6)]
        self.spend(noise[0]).fetch(self._loader, seconds / 20 + data).spend(noise[1])
        with self.phase("forward", seconds * 0.3 + noise[2]):
            pass
        self.backward(seconds * 0.6 + noise[3], reduces=True, waiting=waiting + noise[4])
        self.update(seconds=seconds / 20 + noise[5])
        if self.now - self._turned_at >= 1:
            self.turn()

    def turn(self, after=0.0):
        super().turn(after)
        self._turned_at = self.now
        return self.export()

    def export(self):
        self.writer.read_clock()
        while self.processor.traces.outbox:
            self.writer.write(self.processor.traces.outbox.popleft())
        batch, self._batch = self._batch, []
        self.send(batch)
        return self

    def send(self, batch):
        self.batches += [(self.now, batch)] * bool(batch)

    def finish(self):
        return super().finish().export()


class FiledRank(SteppingRank):
    """Its spans go through the file exporter."""

    def __init__(self, folder, size, rank, output_limit=256, **settings):
        super().__init__(size, rank, **settings)
        files.configure(Settings(output_dir=str(folder), output_limit=output_limit))
        self.exporter = files.FileSpanExporter()

    def send(self, batch):
        self.exporter.export(batch)

    def finish(self):
        super().finish().stop()

    def stop(self):
        """As a kill does."""
        self.exporter.shutdown()
        sending.cancel_exit()


def write(folder, delays, *, seconds=0.1, size=None, ranks=None, **settings):
    """`delays` has each rank's extra wait for data, by `[step, rank]`. All wait for the slowest."""
    waits = delays.max(1, keepdims=True) - delays
    for column, number in enumerate(ranks or range(delays.shape[1])):
        rank = FiledRank(folder, size or delays.shape[1], number, **settings)
        for data, waiting in zip(
            delays[:, column].tolist(), waits[:, column].tolist(), strict=True
        ):
            rank.step(seconds, data, waiting)
        rank.finish()
    return folder


def jitter(steps, size, *spells, seed=0):
    """Delays of about a millisecond, and those of each spell: a rank, a slice of steps and seconds."""
    delays = np.random.default_rng(seed).exponential(0.001, (steps, size))
    for rank, when, seconds in spells:
        delays[when, rank] += seconds
    return delays
