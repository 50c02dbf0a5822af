"""CUDA graphs. A capture executes nothing, and each replay executes all that was captured."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_otel.capture.hooks.communication import Communication, Sequences
from torch_otel.capture.recorder import Recorder
from torch_otel.capture.steps.embedded import Shape
from torch_otel.capture.steps.threads import Threads
from torch_otel.model import names
from torch_otel.model.records import Began, Failure, Finished, Request


@dataclass(eq=False)
class Graph:
    """What ran on the host while one graph was captured. It doesn't change afterwards."""

    thread_id: int
    device: int | None = None
    calls: list[tuple[Request, Sequences]] = field(default_factory=list)
    embeddings: list[tuple[Shape, Shape]] = field(default_factory=list)
    trains: bool = False
    """It holds a backward pass."""
    optimizers: dict[Hashable, None] = field(default_factory=dict)
    seen: bool = True
    """False for a graph that was captured before we were instrumenting."""


class Replay(NamedTuple):
    """A replay that has been begun. The thread that began it ends it."""

    graph: Graph
    phase: Began | None
    record: Began


class Graphs:
    """Keeps what is captured apart from what runs, and counts it at each replay."""

    def __init__(self, recorder: Recorder, threads: Threads, communication: Communication) -> None:
        self.open: list[Graph] = []
        """The captures under way, on any thread."""
        self._recorder, self._device = recorder, recorder.device
        self._here, self._communication = threads.here, communication

    def begin_capture(self, device: int | None) -> Graph:
        graph = Graph(self._here().thread.id, device)
        self._device.begin_capture()
        self.open.append(graph)
        return graph

    def end_capture(self, graph: Graph) -> None:
        if graph in self.open:
            self.open.remove(graph)
            self._device.end_capture()
            self._here().interlude()

    def being_captured(self) -> Graph | None:
        """The graph that the calling thread's work goes into, if any."""
        captures, device = self.open.copy(), self._device.device
        if not captures:
            return None
        thread_id = self._here().thread.id
        own = next((graph for graph in captures if graph.thread_id == thread_id), None)
        return own or (captures[-1] if device is not None and device.capturing() else None)

    def begin_replay(self, graph: Graph | None) -> Replay | None:
        """`graph` is None for one whose capture we didn't see."""
        graph = graph or Graph(0, seen=False)
        if graph.calls or graph.trains or graph.optimizers:
            self._recorder.wake()
        if not self._recorder.awake or self.being_captured():
            return None
        steps, phase = self._here(), None
        if graph.device is not None and steps.drives:
            self._device.use(graph.device, trains=graph.trains)
        if graph.trains:
            phase = steps.enter(names.GRAPH_PHASE)
        elif graph.optimizers:
            steps.enter_optimizer(1)
        for table, ids in graph.embeddings:
            steps.embeds(table, ids, is_first_work=False)
        start = phase.time if phase else steps.mark()
        calls = [self._communication.replay(*captured) for captured in graph.calls]
        unseen = None if graph.seen else {names.STEP_UNMEASURED: "cuda_graph"}
        record = Began("replay", names.GRAPH_REPLAY, start, steps.thread, unseen, calls)
        self._recorder.add(record)
        return Replay(graph, phase, record)

    def end_replay(self, replay: Replay, error: BaseException | None) -> None:
        steps = self._here()
        failure = None if error is None else Failure.of(error)
        self._recorder.add(Finished(replay.record, steps.mark(), failure))
        for optimizer in replay.graph.optimizers:
            steps.leave_optimizer(1, optimizer)
        if replay.phase is not None:
            steps.leave(replay.phase, error)
