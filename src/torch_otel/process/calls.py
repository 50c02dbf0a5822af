"""Follows each collective from its issue to its end, on the host and on the device."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from torch_otel.capture import guard
from torch_otel.model.records import Ended, Failure, Group, Issued, Renumbered
from torch_otel.process.device_times import DeviceTimes
from torch_otel.process.layout import Layout
from torch_otel.process.totals import Totals
from torch_otel.process.work import Collective, Work

_MOST_UNFINISHED = 20_000
_MOST_UNREACHED = 65_536
_MOST_AWAITABLE = 1024
_LEAST_EXPOSED_S = 0.0001


@dataclass(slots=True)
class GroupState:
    """How far this rank's host has got in one group."""

    group: Group
    issued: int = 0
    has_transfers: bool = False


class Calls:
    """Every call that is not known to be over, and the latest that are. Only our thread uses it."""

    def __init__(self, totals: Totals, device: DeviceTimes) -> None:
        self.groups: dict[str, GroupState] = {}
        self.layout = Layout()
        self.unfinished: dict[int, Collective] = {}
        """By the address of its `Issued` record, which it keeps alive."""
        self.recent: deque[Collective] = deque(maxlen=256)
        self.unreached: deque[Collective] = deque()
        """Device calls that the compute stream has not got to, oldest first."""
        self.holding: deque[Work] = deque()
        """The waits, blocking calls and replays that the compute stream has not got past."""
        self.failed_late: list[Collective] = []
        """Calls that failed after the untraced step that issued them."""
        self._totals, self._device = totals, device
        self._on_side_streams: deque[Collective] = deque(maxlen=_MOST_UNFINISHED)
        # A wait may name a call that has ended. Two generations bound how many we keep for that.
        self._awaitable: dict[int, Collective] = {}
        self._older: dict[int, Collective] = {}

    def issue(self, record: Issued, *, marked: bool) -> Collective:
        """`marked` says whether the device's progress past it will become known."""
        call = self.unfinished[id(record)] = Collective(record)
        state = self.groups.get(record.group.name)
        if state is None or state.group is not record.group:
            state = self.groups.setdefault(record.group.name, GroupState(record.group))
            state.group = record.group
            self.layout.note(record.group)
        if call.is_transfer:
            state.has_transfers = True
        else:
            state.issued = record.sequence
        self.recent.append(call)
        self._totals.add_call(call)
        on_device = call.request.on_device
        if on_device or not call.blocking:
            if len(self._awaitable) >= _MOST_AWAITABLE:
                self._older, self._awaitable = self._awaitable, {}
            self._awaitable[id(record)] = call
        if on_device and marked and len(self.unreached) < _MOST_UNREACHED:
            self.unreached.append(call)
            if call.blocking:
                self.hold(call)
        if len(self.unfinished) > _MOST_UNFINISHED:
            del self.unfinished[next(iter(self.unfinished))]
            guard.dropped["records"] += 1
        return call

    def end(self, record: Ended) -> None:
        call = self.unfinished.get(id(record.issued))
        if call is None:
            return
        if record.timing != "completion":
            call.timing = record.timing
        self._finish(call, record.time, record.failure)
        if record.timing == "device" and not call.blocking:
            self._on_side_streams.append(call)

    def has_no_future(self, record: Issued) -> None:
        if call := self.unfinished.get(id(record)):
            call.timing = "wait"

    def renumber(self, record: Renumbered) -> None:
        for call in self.find([record.issued]):
            if not record.sequence and (state := self.groups.get(call.group.name)):
                state.issued = call.sequence - 1
            call.sequence, call.peer = record.sequence, record.peer

    def find(self, records: Iterable[Issued]) -> list[Collective]:
        found = (
            self._awaitable.get(key) or self._older.get(key) or self.unfinished.get(key)
            for key in map(id, records)
        )
        return [call for call in found if call is not None]

    def hold(self, work: Work) -> None:
        if len(self.holding) < _MOST_UNREACHED:
            self.holding.append(work)

    def wait_ended(self, wait: Work) -> None:
        for call in wait.calls:
            if not call.end and (wait.failure or call.timing == "wait"):
                self._finish(call, wait.end, wait.failure)
            elif wait.failure and call.request.on_device and not call.failure:
                call.failure = wait.failure
                self._totals.add_error(call)

    def device_moved(self) -> None:
        """Time the calls that the device has now passed."""
        device, holding = self._device, self.holding
        while self.unreached and self.unreached[0].start <= device.reached:
            self.unreached.popleft()
        while holding and 0 < holding[0].end <= device.reached:
            work = holding.popleft()
            if isinstance(work, Collective):
                self._time(work, device.at_mark(work.start), device.at_mark(work.end))
            elif work.kind == "wait" and work.calls:
                self._time_by_wait(work)
        waiting = self._on_side_streams
        while waiting and (end := device.take_side_mark(waiting[0].end)) is not None:
            call = waiting.popleft()
            self._time(call, device.take_side_mark(call.start), end)

    def _finish(self, call: Collective, time: float, failure: Failure | None) -> None:
        del self.unfinished[id(call.issued)]
        call.end = time
        if failure:
            call.failure = failure
            self._totals.add_error(call)
            if call.outlived_untraced_step:
                self.failed_late.append(call)
        elif call.is_timed:
            self._totals.add_duration(call, time - call.start)

    def _time_by_wait(self, wait: Work) -> None:
        """If the stream was held up, the call that it waited for last ended as the wait did."""
        call, device = max(wait.calls, key=lambda call: call.start), self._device
        began, ended = device.at_mark(wait.start), device.at_mark(wait.end)
        if began is None or ended is None or call.timing != "launch" or call.awaited_on_device:
            return
        call.awaited_on_device = True
        if ended - began > wait.end - wait.start + _LEAST_EXPOSED_S:
            self._time(call, device.at_mark(call.start), ended)

    def _time(self, call: Collective, start: float | None, end: float | None) -> None:
        if start is not None and end is not None and not call.failure:
            call.timing, call.device_seconds = "device", (start, max(start, end))
            self._totals.add_duration(call, max(end - start, 0.0))
