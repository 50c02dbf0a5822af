"""CUDA graphs. A capture executes nothing, and each replay executes all that was captured."""

from __future__ import annotations

from typing import NamedTuple

from torch_otel.capture.device.clock import Event
from torch_otel.capture.guard import guarded
from torch_otel.capture.hooks.captured import Graph, Marks
from torch_otel.capture.hooks.communication import Communication
from torch_otel.capture.recorder import Recorder
from torch_otel.capture.steps.threads import Threads
from torch_otel.model import names
from torch_otel.model.sites import Began


class Replay(NamedTuple):
    """A replay that has been begun. The thread that began it ends it."""

    graph: Graph
    phase: Began | None
    record: Began
    marks: list[tuple[float, Event]] | None
    """Those around its waits, if it is timed."""


class Graphs:
    """Keeps what is captured apart from what runs, and counts it at each replay."""

    def __init__(self, recorder: Recorder, threads: Threads, communication: Communication) -> None:
        self.open: list[Graph] = []
        """The captures under way, on any thread."""
        self._recorder, self._device = recorder, recorder.device
        self._here, self._communication = threads.here, communication
        communication.being_captured = self.being_captured

    def begin_capture(self, device: int | None, marks: Marks | None = None) -> Graph:
        """`marks` is given where nodes of ours can go into the graph."""
        steps = self._here()
        if device is not None and steps.drives:
            self._device.use(device)
        is_timed = steps.drives and self._recorder.settings.device_timing_every
        stream = self._device.current_stream()
        graph = Graph(steps.thread.id, device, stream, marks=marks if is_timed else None)
        self._device.begin_capture()
        self.open.append(graph)
        return graph

    def end_capture(self, graph: Graph) -> None:
        if graph in self.open:
            self.open.remove(graph)
            if graph.unawaited or not graph.marks or len(graph.marks) % 2:
                graph.marks, graph.unawaited = None, {}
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
        unseen = () if graph.seen else ((names.STEP_UNMEASURED, "cuda_graph"),)
        record = steps.phases.begin_other("replay", names.GRAPH_REPLAY, start, calls, unseen)
        return Replay(graph, phase, record, self._aim(graph) if steps.drives else None)

    def end_replay(self, replay: Replay, error: BaseException | None) -> None:
        steps = self._here()
        note, marks, start = steps.phases.note, replay.marks, replay.record.time
        if marks and replay.graph.marks:
            replay.graph.marks.rest()
        if marks and error is None:
            self._device.launched(marks)
            for (began, _), (ended, _) in zip(marks[::2], marks[1::2], strict=True):
                note("wait", "wait", began, ended)
        elif replay.graph.communicates:
            note("unmeasured", "cuda_graph", start, start)
        self._recorder.tape.finish(replay.record, steps.mark(), error)
        for optimizer in replay.graph.optimizers:
            steps.leave_optimizer(1, optimizer)
        if replay.phase is not None:
            steps.leave(replay.phase, error)

    @guarded
    def _aim(self, graph: Graph) -> list[tuple[float, Event]] | None:
        """The host may be many replays ahead of the device, so each needs events of its own."""
        nodes, graph.marks = graph.marks, None  # so that a fault leaves the graph untimed
        marks = self._device.reserve(len(nodes)) if nodes else None
        if nodes and marks:
            nodes.aim([event for _, event in marks])
        graph.marks = nodes
        return marks
