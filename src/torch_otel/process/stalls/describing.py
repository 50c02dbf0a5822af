"""Describes where a stalled rank stands: its stacks, its groups, and what it is waiting for."""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from torch_otel.capture import stored, wait_counters
from torch_otel.capture.recorder import Recorder
from torch_otel.capture.system import loader_workers, loop_site, places
from torch_otel.model import names
from torch_otel.model.records import Attributes, Failure, Place
from torch_otel.process.calls.tracking import GroupState
from torch_otel.process.metrics.series import Point
from torch_otel.process.spans import attributes
from torch_otel.process.stalls import idleness
from torch_otel.process.state import RankState
from torch_otel.process.text import scrubbing, source_files
from torch_otel.process.work import Collective, Work

_MOST_LISTED = 32
_NO_ERRORS = (StopIteration, ImportError)
_CHECKPOINTS = (names.CHECKPOINT_SAVE, names.CHECKPOINT_LOAD)
_COMPILER_FILES = (
    "_dynamo/convert_frame.py",
    "_inductor/compile_fx.py",
    "_inductor/async_compile.py",
)
_CALL_FIELDS = (
    names.OPERATION,
    names.GROUP,
    names.SEQUENCE,
    names.SIZE,
    names.DTYPE,
    names.SPARSE,
    names.PEER,
)


class Stream(NamedTuple):
    """Where the compute stream stands, as the last probe found it."""

    doing: str | None
    """`waiting`, `computing`, `graph` or `idle`. None where that can't be told."""
    held_by: list[Collective]
    unreached: list[Collective]


def describe(state: RankState, recorder: Recorder, now: float, since: float) -> Attributes:
    stream, stack = _stream(state, since), _stack(state)
    waiting = _in_flight(state, stream, now - (now - since) / 2)
    involved = {call.group.name for call in waiting}
    groups = sorted(
        state.calls.groups.values(), key=lambda g: (g.group.name not in involved, -g.issued)
    )
    unreached = set(stream.unreached if stream else ())
    recent = list(state.calls.recent)[-_MOST_LISTED:]
    details: Attributes = {
        names.STALL_DURATION: now - since,
        names.STALL_GROUPS: [_group(each, waiting, stream) for each in groups[:_MOST_LISTED]],
        names.STALL_IN_FLIGHT: [_call(c, now, c not in unreached) for c in waiting[:_MOST_LISTED]],
        names.STALL_HISTORY: [_call(call, now, call not in unreached) for call in recent],
        names.STACK: scrubbing.stack(stack),
        names.TRAIL: state.trail.as_text(
            in_step=state.position.start is not None,
            launched=recorder.identity.launched,
            loops=source_files.loops_around(stack),
        ),
    }
    phase = next((work.name for work in _running(state) if work.kind == "phase"), None)
    waits_for_workers = any(frame.function == "_try_get_data" for frame in stack)
    optional = {
        names.STALL_REASON: _reason(state, recorder, stack),
        names.STALL_WORKER_STACK: waits_for_workers
        and scrubbing.stack(loader_workers.first_busy(chain(*state.loader_workers))),
        names.STALL_DEVICE: stream and stream.doing,
        names.STALL_AUTOGRAD_STACK: _autograd_stack() if phase == "backward" else None,
        names.STEP_PHASE: _phase_on_device(state) if stream and stream.doing != "idle" else phase,
    }
    details |= _hidden_error(state, recorder)
    return {**details, **{name: value for name, value in optional.items() if value}}


def _hidden_error(state: RankState, recorder: Recorder) -> Attributes:
    """One that has ended the training loop, and that the rank is still handling."""
    driver = state.driver
    error = places.error_being_handled(driver.id) if driver else None
    if not (driver and stored.is_a(error, Exception)) or stored.is_a(error, *_NO_ERRORS):
        return {}
    frame = places.all_frames().get(driver.id)
    if error is None or frame is None or not loop_site.has_left(recorder.loop_site, frame):
        return {}
    failure = Failure.of(error)
    return {
        names.STALL_ERROR_TYPE: failure.type,
        names.STALL_ERROR_MESSAGE: failure.message,
        names.STALL_ERROR_STACK: scrubbing.stack(failure.stack),
    }


def points(
    state: RankState, recorder: Recorder, now: float, since: float, *, has_left: bool
) -> Iterator[Point]:
    stream = _stream(state, since)
    in_flight = [call for call in list(state.calls.unfinished.values()) if call.in_flight]
    if stream:
        in_flight = list(dict.fromkeys(in_flight + stream.held_by))
    by_label: dict[str, list[GroupState]] = {}
    for each in list(state.calls.groups.values()):
        by_label.setdefault(state.totals.group_label(each.group.label), []).append(each)
    for label, groups in by_label.items():
        labels, group_names = {names.GROUP: label}, {each.group.name for each in groups}
        starts = [call.start for call in in_flight if call.group.name in group_names]
        backlog = sum(_backlog(each) or 0 for each in groups)
        yield names.COLLECTIVE_ACTIVE, max(len(starts), backlog), labels
        yield names.COLLECTIVE_OLDEST_AGE, now - min(starts, default=now), labels
        yield names.COLLECTIVE_LAST_SEQUENCE, max(each.issued for each in groups), labels
    idle = 0.0 if has_left else max(now - since, 0.0)
    reason = _reason(state, recorder, _stack(state)) if idle > 1 else None
    yield names.STALLED_FOR, idle * (reason != names.IDLE), {names.STALL_REASON: reason or "none"}


def _stream(state: RankState, since: float) -> Stream | None:
    probed, reached = state.probed, state.device.reached
    if probed is None or probed.time < since:
        return None
    unreached = list(state.calls.unreached) if probed.busy else []
    holder = next((work for work in list(state.calls.holding) if work.start <= reached), None)
    if holder and (probed.busy or not holder.end):
        calls = [holder] if isinstance(holder, Collective) else list(holder.calls)
        if holder.kind != "replay":
            return Stream("waiting", calls, unreached)
        if calls or holder.attributes:
            return Stream("graph", calls, [call for call in unreached if call not in calls])
    if not probed.busy:
        return Stream("idle", [], [])
    # Between the two marks, C++ may have made the stream wait for a call without our seeing it.
    for call in unreached:
        in_stretch = probed.next_mark is None or call.start < probed.next_mark
        if in_stretch and not (call.awaited or call.request.origin in ("ddp", "fsdp")):
            return Stream(None, [call], [each for each in unreached if each.start > call.start])
    return Stream("computing", [], unreached)


def _in_flight(state: RankState, stream: Stream | None, long_ago: float) -> list[Collective]:
    """What holds the rank up comes first. Another thread's call is listed only if it is stuck too."""
    driver = state.driver
    on_host = [call for call in state.calls.unfinished.values() if call.in_flight]
    own = [call for call in on_host if call.thread is driver]
    others = [call for call in on_host if call.thread is not driver and call.start < long_ago]
    if stream and stream.doing != "idle":
        return list(dict.fromkeys([*stream.held_by, *stream.unreached, *own, *others]))
    for each in state.calls.groups.values():  # the group's last calls, as many as it owes
        if backlog := _backlog(each):
            calls = [c for c in state.calls.recent if c.group.name == each.group.name]
            own += [call for call in calls if call.request.on_device][-backlog:]
    return [*sorted(set(own), key=lambda call: call.start), *others]


def _backlog(state: GroupState) -> int | None:
    """The flight recorder mixes the counters of transfers and collectives, so it needs a group with none."""
    return state.group.backlog() if state.group.backlog and not state.has_transfers else None


def _running(state: RankState) -> list[Work]:
    """The driving thread's work under way, innermost first."""
    driver = state.driver
    return [work for work in reversed(list(state.running.values())) if work.thread is driver]


def _phase_on_device(state: RankState) -> str | None:
    reached, timeline = state.device.reached, state.timeline
    for work in (*(work for step in timeline.held for work in step.work), *timeline.open):
        own_phase = work.kind == "phase" and work.thread is state.driver
        if own_phase and work.start <= reached < (work.end or float("inf")):
            return work.name
    return None


def _stack(state: RankState) -> list[Place]:
    frames, driver = places.all_frames(), state.driver
    if driver and driver.id == threading.get_ident():  # it is flushing
        return places.stack_of(sys._getframe(1))
    frame = frames.get(driver.id if driver else 0) or frames.get(threading.main_thread().ident or 0)
    return places.stack_of(frame)


def _autograd_stack() -> str:
    """On a device, backward runs on a thread that C++ made. It has frames only while it runs Python."""
    started_by_python = {t.ident for t in threading.enumerate() if "Dummy" not in type(t).__name__}
    frames = [f for ident, f in places.all_frames().items() if ident not in started_by_python]
    return scrubbing.stack(places.stack_of(frames[0])) if frames else ""


def _reason(state: RankState, recorder: Recorder, stack: list[Place]) -> str | None:
    if any(f.file.endswith(_COMPILER_FILES) and f.function != "<module>" for f in stack):
        return "compilation"
    if any(work.name in _CHECKPOINTS for work in _running(state)):
        return "checkpoint"
    active = (reading.name for reading in wait_counters.read_own() if reading.active)
    if counter := next((name for name in active if name not in _CHECKPOINTS), None):
        return counter
    is_busy = (state.probed and state.probed.busy) or _hidden_error(state, recorder)
    is_done = idleness.has_left_its_loop(state, recorder) and not is_busy
    return names.IDLE if is_done or idleness.serves(state, recorder, stack) else None


def _group(state: GroupState, waiting: list[Collective], stream: Stream | None) -> str:
    def before_first_of(calls: list[Collective]) -> int:
        own = (c for c in calls if c.group.name == state.group.name and not c.is_transfer)
        return min((call.sequence - 1 for call in own), default=state.issued)

    unknown = state.group.backlog is not None and stream is None and _backlog(state) is None
    unknown |= state.forgotten == state.issued
    described = {
        "group": state.group.name,
        "ranks": attributes.members(state.group),
        "issued": state.issued,
        "completed": None if unknown else before_first_of(waiting),
    }
    if stream is not None:
        described["arrived"] = before_first_of(stream.unreached)
    return json.dumps(described)


def _call(call: Collective, now: float, arrived: bool) -> str:
    details = attributes.of_collective(call)
    short = {name.rpartition(".")[2]: details[name] for name in _CALL_FIELDS if name in details}
    short.update(device=call.request.on_device, age=round(now - call.start, 3))
    if place := call.key[0].place:
        short["place"] = scrubbing.place(place)
    return json.dumps(short if arrived else {**short, "arrived": False})
