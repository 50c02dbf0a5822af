"""One traced step of all ranks as a dependency graph, which can be run again with other durations.

A rank's compute runs in order. A call starts when its last member has issued it and the one before
it in the same queue has ended, and a rank goes on from a wait when its calls have ended. No two
ranks' clocks are compared: only durations are used. The step is run twice in a row, because a rank
that finishes early, as a pipeline's last stage does, starts the next one early.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from torch_otel.model import names
from torch_otel.model.outline import Outline, Request

_PROMPT_S = 0.001
"""A wait that begins this soon after a call was issued ends when the call does."""
_BLOCKED_S = 0.0002
"""A wait that lasts this long was held up by its last call."""
_OVERSHOOT = 1.05
_WAIT_ENDS, _PHASE_ENDS, _PHASE_BEGINS, _ISSUES, _WAIT_BEGINS = range(5)
_COMPUTE, _ISSUE, _AWAIT = range(3)


class Compute(NamedTuple):
    """One phase of one rank, or all that the rank does outside phases, less its waits."""

    rank: int
    kind: str


class Stretch(NamedTuple):
    """A piece of the critical path. Times are seconds from the start of its rank's step."""

    rank: int
    part: Compute | Request
    start: float
    end: float


Lane = list[tuple[int, int, float, float]]
"""What a rank does in order: the action, its part, its seconds, and when it was over."""


class Graph:
    """`parts` are what takes time, and `seconds` how long each took. Nothing changes once it is made.

    Raises `ValueError` if the ranks' calls can't be put in any order.
    """

    def __init__(
        self, outlines: Mapping[int, Outline], own_times: Mapping[int, float], actual: float
    ) -> None:
        """`own_times` has each rank's own time in the step and the gap before it, which took `actual`."""
        self.parts: list[Compute | Request | None] = [None]
        self.seconds = [0.0]
        self._by_key: dict[Hashable, int] = {}
        self._members: dict[int, int] = {}
        self._before: dict[int, int] = {}
        self._inexact: set[int] = set()
        self._seen_end: set[int] = set()
        lanes = [self._lane(rank, outlines[rank], own_times[rank]) for rank in outlines]
        self._settle_transfers()
        # The edges, in an order in which each node is final before any edge leaves it. A call's
        # node has the number of its part. An edge has a source, a target, a part, and the share of
        # that part's duration that it lasts.
        self._edges: list[tuple[int, int, int, float]] = []
        self._starts = range(len(self.seconds), len(self.seconds) + len(lanes))
        self._ends = list(self._starts)
        self._reached: list[tuple[int, float]] = [(rank, 0.0) for rank in outlines]
        """For each node from `_starts` on, its rank and when that really got there."""
        self._nodes = self._connect(lanes)
        if self._inexact and self.run() > _OVERSHOOT * actual:
            for part in self._inexact:  # even the quickest of their kind was mostly waiting
                self.seconds[part] = 0.0
        del self._by_key, self._members, self._before, self._inexact, self._seen_end

    def __len__(self) -> int:
        return len(self._edges)

    def run(self, seconds: Sequence[float] | None = None) -> float:
        """How long the step takes if each part takes these seconds. Minus infinity cuts a call out."""
        times = self._second_run(seconds or self.seconds)
        return max(times[node] for node in self._ends) - max(times[node] for node in self._starts)

    @cached_property
    def critical_path(self) -> dict[int, float]:
        """By part, its seconds on the chain that decides the step's length. No other part matters."""
        on_path = defaultdict[int, float](float)
        for _, part, length in self._walk_back():
            on_path[part] += length
        return on_path

    def critical_stretches(self) -> list[Stretch]:
        """The same chain in order. A transfer is shown on the rank that goes on after it."""
        found: list[Stretch] = []
        for node, index, length in self._walk_back():
            if node >= self._starts.start:
                rank, end = self._reached[node - self._starts.start]
            if (part := self.parts[index]) and length > 0:
                if found and found[-1][:2] == (rank, part) and found[-1].start - end < _BLOCKED_S:
                    found[-1] = found[-1]._replace(start=end - length)
                else:
                    found.append(Stretch(rank, part, end - length, end))
                end -= length
        return found[::-1]

    def _walk_back(self) -> Iterator[tuple[int, int, float]]:
        """Each edge of the critical path, from its end: the node that it leads to, its part and seconds."""
        times = self._second_run(self.seconds)
        node = max(self._ends, key=times.__getitem__)
        for source, target, part, share in reversed(self._edges):
            if target == node:
                length = self.seconds[part] * share
                if times[source] + length == times[node]:
                    yield node, part, length
                    node = source

    def _second_run(self, seconds: Sequence[float]) -> list[float]:
        first = self._times(seconds, [0.0] * len(self._starts))
        return self._times(seconds, [first[node] for node in self._ends])

    def _times(self, seconds: Sequence[float], starts: list[float]) -> list[float]:
        times = [0.0] * self._nodes
        times[self._starts.start : self._starts.stop] = starts
        for source, target, part, share in self._edges:
            time = times[source] + seconds[part] * share
            if time > times[target]:
                times[target] = time
        return times

    def _add(self, part: Compute | Request, seconds: float = 0.0) -> int:
        self.parts.append(part)
        self.seconds.append(seconds)
        return len(self.parts) - 1

    def _lane(self, rank: int, outline: Outline, own_time: float) -> Lane:
        """It computes for some seconds, issues a call, or awaits one."""
        call_parts, seconds = self._calls(rank, outline), self.seconds
        events = [(start, _ISSUES, i) for i, (_, _, start, _) in enumerate(outline.calls)]
        for index, (start, end, waited) in enumerate(outline.waits):
            issued = outline.calls[max(waited)][2] if waited else start
            events += (
                (start, _WAIT_BEGINS, index),
                (max(end, start, issued) + 1e-9, _WAIT_ENDS, index),
            )
        for kind, start, end in outline.phases:
            if end > start:
                part = self._add(Compute(rank, kind))
                events += ((start, _PHASE_BEGINS, part), (end, _PHASE_ENDS, part))
        first_part = len(seconds) - sum(end > start for _, start, end in outline.phases)
        other = self._add(Compute(rank, "other"))
        events.sort()
        events.append((outline.seconds, -1, 0))
        lane, running, waiting, now = Lane(), [other], 0, 0.0
        for time, event, index in events:
            if time > now:
                if not waiting:
                    lane.append((_COMPUTE, running[-1], time - now, time))
                    seconds[running[-1]] += time - now
                now = time
            if event == _ISSUES:
                lane.append((_ISSUE, call_parts[index], 0.0, time))
            elif event == _WAIT_BEGINS:
                waiting += 1
            elif event == _WAIT_ENDS:
                waiting -= 1
                lane += [(_AWAIT, call_parts[each], 0.0, time) for each in outline.waits[index][2]]
            elif event == _PHASE_BEGINS:
                running.append(index)
            elif event == _PHASE_ENDS:
                running.remove(index)
        return self._fit_other(lane, other, own_time - sum(seconds[first_part:other]))

    def _fit_other(self, lane: Lane, other: int, wanted: float) -> Lane:
        """Own time outside phases includes the gap. Time there beyond it was spent in unseen waits."""
        wanted, found = max(wanted, 0.0), self.seconds[other]
        self.seconds[other] = wanted
        if wanted >= found:
            return [(_COMPUTE, other, wanted - found, 0.0), *lane]
        scale = wanted / found
        return [(what, part, s * scale if part == other else s, at) for what, part, s, at in lane]

    def _calls(self, rank: int, outline: Outline) -> list[int]:
        """Match each call with its other members', and keep the shortest that any of them took."""
        calls, seconds, by_key = outline.calls, self.seconds, self._by_key
        awaited: dict[int, tuple[float, bool]] = {}
        for start, end, waited in outline.waits:
            for index in waited:
                if index not in awaited and calls[index][3] is None:
                    blocked = index == max(waited) and end - start > _BLOCKED_S
                    awaited[index] = end, blocked or start - calls[index][2] < _PROMPT_S
        found, queues = [], dict[tuple[str, str, int | None], tuple[int, float]]()
        for index, (request, sequence, start, seen) in enumerate(calls):
            end, exact = awaited.get(index, (float("inf"), False)) if seen is None else (seen, True)
            key = call_key(rank, request, sequence, index)
            if (part := by_key.get(key)) is None:
                part = by_key[key] = self._add(request, float("inf"))
            self._members[part] = self._members.get(part, 0) + 1
            if earlier := queues.get(queue := request[:3]):
                self._before[part] = earlier[0]
                start = earlier[1] if start < earlier[1] <= end else start
            queues[queue] = part, end if exact else 0.0
            if end - start < seconds[part]:
                seconds[part] = max(end - start, 0.0)
            (self._seen_end if exact else self._inexact).add(part)
            found.append(part)
        return found

    def _settle_transfers(self) -> None:
        """Where a member's end wasn't seen, the others' times may all include waiting for it."""
        least: dict[tuple[str, bool, int], float] = {}

        def kind(part: int) -> tuple[str, bool, int]:
            request = self.parts[part]
            assert isinstance(request, Request)
            return request.group, request.operation in names.TRANSFERS, request.size

        for part in self._seen_end if self._inexact else ():
            least[kind(part)] = min(least.get(kind(part), float("inf")), self.seconds[part])
        for part in self._inexact:
            self.seconds[part] = least[kind(part)] if part in self._seen_end else 0.0

    def _connect(self, lanes: list[Lane]) -> int:
        """Advance each rank until it awaits a call that some member has yet to issue."""
        seconds, missing, before = self.seconds, self._members, self._before
        places, at, nodes = [0] * len(lanes), self._ends, self._starts.stop
        runnable, blocked = list(range(len(lanes))), defaultdict[int, list[int]](list)
        add, reached = self._edges.append, self._reached
        while runnable:
            number = runnable.pop()
            lane, place, node = lanes[number], places[number], at[number]
            rank = reached[number][0]
            while place < len(lane):
                what, part, length, over_at = lane[place]
                if what == _ISSUE:
                    add((node, part, 0, 0.0))
                    missing[part] -= 1
                    if not missing[part]:
                        if (earlier := before.get(part)) and not missing[earlier]:
                            add((earlier, part, earlier, 1.0))
                        runnable += blocked.pop(part, ())
                elif what == _AWAIT:
                    if missing[part]:
                        blocked[part].append(number)
                        break
                    add((node, nodes, 0, 0.0))
                    add((part, nodes, part, 1.0))
                    reached.append((rank, over_at))
                    node, nodes = nodes, nodes + 1
                elif length > 0:
                    add((node, nodes, part, length / seconds[part]))
                    reached.append((rank, over_at))
                    node, nodes = nodes, nodes + 1
                place += 1
            places[number], at[number] = place, node
        if blocked:
            raise ValueError("the ranks wait for each other")
        return nodes


def call_key(rank: int, request: Request, sequence: int, index: int) -> Hashable:
    """The same on every member of the call."""
    operation, group, peer = request[:3]
    if not sequence or group.startswith("unregistered"):
        return rank, index, None
    if operation in names.TRANSFERS:
        return (
            (group, rank, peer, sequence) if operation == "send" else (group, peer, rank, sequence)
        )
    return group, sequence
