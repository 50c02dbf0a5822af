"""Follows each collective from its issue to its end, on the host and on the device."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter

from torch_otel.capture import guard
from torch_otel.model import names
from torch_otel.model.records import Failure, Group
from torch_otel.model.sites import CallSite, Issued, Renumbered
from torch_otel.process.calls.groups import Layout
from torch_otel.process.metrics.call_totals import Tally
from torch_otel.process.metrics.series import Totals
from torch_otel.process.steps.device_times import DeviceTimes
from torch_otel.process.work import CallKey, Collective, Work

_MOST_UNFINISHED = 20_000
_MOST_UNREACHED = 65_536
_MOST_AWAITABLE = 1024
_MOST_RECENT = 256
_LEAST_EXPOSED_S = 0.0001

key_of: Callable[[Issued], CallKey] = attrgetter("site", "time", "sequence")


@dataclass(slots=True)
class GroupState:
    """How far this rank's host has got in one group."""

    group: Group
    issued: int = 0
    has_transfers: bool = False
    forgotten: int | None = None
    """A call whose end may have been dropped from the tape."""


class Calls:
    """Every call that is not known to be over, and the latest that are. Only our thread uses it."""

    def __init__(self, totals: Totals, device: DeviceTimes) -> None:
        self.groups: dict[str, GroupState] = {}
        self.layout = Layout()
        self.unfinished: dict[CallKey, Collective] = {}
        self.unreached: deque[Collective] = deque()
        """Device calls that the compute stream has not got to, oldest first."""
        self.holding: deque[Work] = deque()
        """The waits, blocking calls and replays that the compute stream has not got past."""
        self.failed_late: list[Collective] = []
        """Calls that failed after the untraced step that issued them."""
        self._totals, self._device = totals, device
        self.recent: deque[Collective] = deque(maxlen=_MOST_RECENT)
        self.tallies: dict[tuple[str, Group, str], Tally] = defaultdict(Tally)
        self._on_side_streams: deque[Collective] = deque(maxlen=_MOST_UNFINISHED)
        # A wait may name a call that has ended. Two generations bound how many we keep for that.
        self._awaitable: dict[CallKey, Collective] = {}
        self._older: dict[CallKey, Collective] = {}

    def issue(self, site: CallSite, time: float, sequence: int, *, marked: bool) -> Collective:
        """`marked` says that it is on a device, whose progress past it will become known."""
        call, unfinished = Collective.of(site, time, sequence), self.unfinished
        unfinished[call.key] = call
        group, request = call.group, call.request
        state = self.state_of(group)
        if call.name in names.TRANSFERS:
            state.has_transfers = True
        else:
            state.issued = call.sequence
        self.recent.append(call)
        tally = self.tallies[call.name, group, request.origin]
        tally.calls += 1
        tally.size += request.size
        if request.on_device or not call.blocking:
            self._keep(call)
        if marked and len(self.unreached) < _MOST_UNREACHED:
            self.unreached.append(call)
            if call.blocking:
                self.hold(call)
        if len(unfinished) > _MOST_UNFINISHED:
            del unfinished[next(iter(unfinished))]
            guard.dropped["records"] += 1
        return call

    def end(self, key: CallKey, time: float, timing: str, failure: Failure | None = None) -> None:
        call = self.unfinished.pop(key, None)
        if call is None:
            return
        call.end = time
        if timing != "completion":
            call.timing = timing
            if timing == "device" and not call.blocking:
                self._on_side_streams.append(call)
        if failure:
            self._fail(call, failure)
        elif not call.request.on_device and timing != "launch":
            self.tallies[call.name, call.group, call.request.origin].durations.append(
                call.end - call.start
            )

    def add_to_totals(self) -> None:
        """Once for a batch of entries, which holds few kinds of call."""
        for (operation, group, origin), tally in self.tallies.items():
            self._totals.add_calls(operation, group, origin, tally)
        self.tallies.clear()

    def forget_unfinished(self) -> None:
        for call in (*self.unreached, *self.unfinished.values()):
            self.state_of(call.group).forgotten = self.state_of(call.group).issued
        for calls in (self.unfinished, self.recent, self.unreached, self.holding):
            calls.clear()

    def has_no_future(self, record: Issued) -> None:
        if call := self.unfinished.get(key_of(record)):
            call.timing = "wait"

    def renumber(self, record: Renumbered) -> None:
        for call in self.find([record.issued]):
            if not record.sequence and (state := self.groups.get(call.group.name)):
                state.issued = call.sequence - 1
            call.sequence, call.peer = record.sequence, record.peer

    def find(self, calls: Iterable[Issued]) -> tuple[Collective, ...]:
        found = (
            self._awaitable.get(key)
            or self._older.get(key)
            or self.unfinished.get(key)
            or self._revive(key)
            for key in map(key_of, calls)
        )
        return tuple(filter(None, found))

    def hold(self, work: Work) -> None:
        if len(self.holding) < _MOST_UNREACHED:
            self.holding.append(work)

    def wait_ended(self, wait: Work) -> None:
        for call in wait.calls:
            if not call.end and (wait.failure or call.timing == "wait"):
                self.end(call.key, wait.end, "completion", wait.failure)
            elif wait.failure and call.request.on_device and not call.failure:
                self._fail(call, wait.failure)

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

    def state_of(self, group: Group) -> GroupState:
        state = self.groups.get(group.name)
        if state is None or state.group is not group:
            state = self.groups.setdefault(group.name, GroupState(group))
            state.group = group
            self.layout.note(group)
        return state

    def _keep(self, awaitable: Collective) -> None:
        if len(self._awaitable) >= _MOST_AWAITABLE:
            self._older, self._awaitable = self._awaitable, {}
        self._awaitable[awaitable.key] = awaitable

    def _revive(self, key: CallKey) -> Collective | None:
        """A device's call may be under way long after its step was summed."""
        if not key[0].request.on_device:
            return None
        self._keep(call := Collective.of(*key))
        call.end, call.timing, call.outlived_untraced_step = call.start, "launch", True
        return call

    def _fail(self, call: Collective, failure: Failure) -> None:
        call.failure = failure
        if call.outlived_untraced_step:
            self.failed_late.append(call)
        self.tallies[call.name, call.group, call.request.origin].errors += 1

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
            self.tallies[call.name, call.group, call.request.origin].durations.append(
                max(end - start, 0.0)
            )
