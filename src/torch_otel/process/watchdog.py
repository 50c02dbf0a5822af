"""Notices that a rank makes no progress, and describes where it stands.

It reads plain records and Python stacks. It calls no device API and takes no lock of training's.
"""

from __future__ import annotations

import json
import sys
import traceback
from collections import deque
from collections.abc import Iterator
from time import perf_counter

from torch_otel import wait_counters
from torch_otel.capture.recorder import Recorder
from torch_otel.model import names
from torch_otel.model.records import MOST_TEXT, Attributes, Collective, Group
from torch_otel.process import attributes
from torch_otel.process.totals import Point, Totals

_LONGEST_PAUSE_S = 1800.0
_MOST_LISTED = 32
_COMPILER_FILES = (
    "_dynamo/convert_frame.py",
    "_inductor/compile_fx.py",
    "_inductor/async_compile.py",
)


class Watchdog:
    def __init__(self, recorder: Recorder, totals: Totals) -> None:
        self.recent: deque[Collective] = deque(maxlen=2048)
        self._recorder, self._totals = recorder, totals
        self._progress_at = perf_counter()
        self._stalled_since = self._next_report = 0.0

    @property
    def progress_at(self) -> float:
        return max(self._progress_at, self._recorder.steps.active_at)

    def note_progress(self, time: float) -> None:
        self._progress_at = max(self._progress_at, time)

    def due(self, now: float) -> bool:
        """True after the timeout, and then each time that the stall has doubled in length."""
        timeout, since = self._recorder.settings.stall_timeout, self.progress_at
        if since != self._stalled_since:
            self._stalled_since, self._next_report = since, since + timeout
        if not timeout or now < self._next_report or self._finished():
            return False
        self._next_report = now + min(now - since, _LONGEST_PAUSE_S)
        return True

    def describe(self) -> Attributes:
        now, stack = perf_counter(), self._stack()
        backlogs = {group: _backlog(group) for group in self._groups()}
        waiting = self._in_flight(backlogs)
        involved = {call.group for call in waiting}
        groups = sorted(backlogs, key=lambda group: (group not in involved, -group.issued))
        details: Attributes = {
            names.STALL_DURATION: now - self.progress_at,
            names.STALL_GROUPS: [
                _describe_group(group, backlogs[group], waiting) for group in groups[:_MOST_LISTED]
            ],
            names.STALL_IN_FLIGHT: [_describe_call(call, now) for call in waiting[:_MOST_LISTED]],
            names.STALL_HISTORY: [
                _describe_call(c, now) for c in list(self.recent)[-_MOST_LISTED:]
            ],
            names.STACK: "".join(stack.format())[-MOST_TEXT:],
        }
        if reason := _reason(stack):
            details[names.STALL_REASON] = reason
        if phase := self._recorder.steps.phases.current:
            details[names.STEP_PHASE] = phase.name
        return details

    def points(self) -> Iterator[Point]:
        now = perf_counter()
        by_label: dict[str, list[Group]] = {}
        for group in self._groups():
            by_label.setdefault(self._totals.group_label(group.label), []).append(group)
        in_flight = [call for call in self._totals.unfinished if call.in_flight]
        for label, groups in by_label.items():
            labels = {names.GROUP: label}
            starts = [call.start for call in in_flight if call.group in groups]
            yield (
                names.COLLECTIVE_ACTIVE,
                len(starts) + sum(_backlog(g) or 0 for g in groups),
                labels,
            )
            yield names.COLLECTIVE_OLDEST_AGE, now - min(starts, default=now), labels
            yield names.COLLECTIVE_LAST_SEQUENCE, max(group.issued for group in groups), labels
        idle = 0.0 if self._finished() else now - self.progress_at
        reason = _reason(self._stack()) if idle > 1 else None
        yield names.STALLED_FOR, idle, {names.STALL_REASON: reason or "none"}

    def _finished(self) -> bool:
        """A rank that has left its world and done nothing since is not stuck in training."""
        return self._recorder.left_world_at >= self.progress_at

    def _groups(self) -> list[Group]:
        return [group for group in self._recorder.groups.copy() if group.issued or group.transfers]

    def _in_flight(self, backlogs: dict[Group, int | None]) -> list[Collective]:
        """In the order of issue. On a device backend: a group's last calls, as many as it owes."""
        waiting = [call for call in self._totals.unfinished if call.in_flight]
        for group, backlog in backlogs.items():
            if backlog:
                waiting += [c for c in self.recent if c.group is group and c.device_backend][
                    -backlog:
                ]
        return sorted(waiting, key=lambda call: call.start)

    def _stack(self) -> traceback.StackSummary:
        frame = sys._current_frames().get(self._recorder.training_thread or 0)
        return traceback.extract_stack(frame) if frame else traceback.StackSummary()


def _backlog(group: Group) -> int | None:
    return group.backlog() if group.backlog else None


def _reason(stack: traceback.StackSummary) -> str | None:
    if any(f.filename.endswith(_COMPILER_FILES) and f.name != "<module>" for f in stack):
        return "compilation"
    active = [reading.name for reading in wait_counters.read_own() if reading.active]
    if any(name in (names.CHECKPOINT_SAVE, names.CHECKPOINT_LOAD) for name in active):
        return "checkpoint"
    return active[0] if active else None


def _describe_group(group: Group, backlog: int | None, waiting: list[Collective]) -> str:
    open_calls = [c for c in waiting if c.group is group and c.name not in ("send", "recv")]
    completed = min((call.sequence - 1 for call in open_calls), default=group.issued)
    unknown = group.backlog is not None and backlog is None
    return json.dumps(
        {
            "group": group.name,
            "ranks": attributes.members(group),
            "issued": group.issued,
            "completed": None if unknown else completed,
        }
    )


def _describe_call(call: Collective, now: float) -> str:
    details = attributes.of_collective(call)
    short = {name.rpartition(".")[2]: details[name] for name in _CALL_FIELDS if name in details}
    return json.dumps({**short, "device": call.device_backend, "age": round(now - call.start, 3)})


_CALL_FIELDS = (
    names.OPERATION,
    names.GROUP,
    names.SEQUENCE,
    names.SIZE,
    names.DTYPE,
    names.SPARSE,
    names.PEER,
)
