"""Translates a host time into the time at which the compute stream got to the same point."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from torch_otel.model.records import Reached
from torch_otel.process.work import Collective, Span, Work

_MOST_MARKS = 1 << 18
_MOST_SIDE_MARKS = 1 << 15
_CAUGHT_UP_S = 0.0005
_CAUGHT_UP_SHARE = 0.1
_FULL_QUEUE_S = 0.003
"""A full launch queue holds the host to the device's pace, and its 1,000 kernels last at least this long."""


class DeviceTimes:
    """The marks that the device has passed. Only our thread uses it.

    Later points never map to earlier times, so what is disjoint on the host is disjoint here.
    """

    def __init__(self) -> None:
        self.reached = 0.0
        """The host time of the last mark that the compute stream has passed."""
        self.offset = 0.0
        self._host, self._device = array("d"), array("d")
        self._side: dict[float, float] = {}

    def add(self, record: Reached) -> None:
        self.offset = record.offset
        host, device = self._host, self._device
        for host_time, device_time in record.marks:
            if host_time > self.reached:
                self.reached = host_time
                host.append(host_time)
                device.append(max(device_time, device[-1]) if device else device_time)
        if len(self._side) > _MOST_SIDE_MARKS:
            self._side.clear()
        self._side.update(record.side_marks)
        if len(host) > _MOST_MARKS:
            self.forget_before(host[len(host) // 2])

    def forget_before(self, host_time: float) -> None:
        if (count := bisect_right(self._host, host_time) - 1) > 0:
            del self._host[:count], self._device[:count]

    def knows(self, host_time: float) -> bool:
        return bool(self._host) and self._host[0] <= host_time <= self.reached

    def at_mark(self, host_time: float) -> float | None:
        """On the device's own clock."""
        index = bisect_left(self._host, host_time)
        found = index < len(self._host) and self._host[index] == host_time
        return self._device[index] if found else None

    def take_side_mark(self, host_time: float) -> float | None:
        return self._side.pop(host_time, None)

    def place(self, host_time: float) -> float:
        """Between two marks, the device can't be ahead of the host, or outside those marks."""
        host, device = self._host, self._device
        after = bisect_right(host, host_time)
        if after and host[after - 1] == host_time:
            return device[after - 1] + self.offset
        placed = max(host_time, device[after - 1] + self.offset) if after else host_time
        return min(placed, device[after] + self.offset) if after < len(host) else placed

    def place_all(self, host_times: Sequence[float]) -> list[float]:
        """They are in order, and most are marks. The first may be 0, which stands for no time."""
        first = bisect_left(self._host, host_times[0] or host_times[1])
        last = bisect_right(self._host, host_times[-1])
        marks = dict(zip(self._host[first:last], self._device[first:last], strict=True))
        offset = self.offset
        return [marks[each] + offset if each in marks else self.place(each) for each in host_times]

    def place_work(self, work: Work) -> None:
        if isinstance(work, Collective) and work.device_seconds:
            start, end = work.device_seconds
            work.device_span = start + self.offset, end + self.offset
        elif isinstance(work, Collective):
            if work.request.on_device:  # only its arrival is known
                work.device_span = (self.place(work.start),) * 2
        elif work.end and work.kind != "operation":
            work.device_span = self.place(work.start), self.place(work.end)

    def starved(self, start: float, end: float) -> list[Span]:
        """Between two host times: the stretches whose length the host set, and not the device.

        The device had run out of work by the end of each. Kernels that ran inside one can't be
        seen, so this is an upper bound on how long the device was idle in it.
        """
        host, device, offset = self._host, self._device, self.offset
        spans = []
        for index in range(max(bisect_right(host, start), 1), bisect_right(host, end)):
            free_at, lag = device[index - 1] + offset, device[index] + offset - host[index]
            waited = host[index] - free_at
            if waited > 0 and lag < min(
                max(_CAUGHT_UP_S, _CAUGHT_UP_SHARE * waited), _FULL_QUEUE_S
            ):
                spans.append((free_at, host[index]))
        return spans
