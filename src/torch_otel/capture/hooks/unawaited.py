"""Calls on a device that its compute stream has not been seen to wait for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from torch_otel.model.sites import Issued

BACKENDS_STREAM, LET_GO = -1, -2
"""Where an asynchronous call is until some stream of the job's waits for it: the second once its `Work` is gone."""
_MOST_ON_A_STREAM = 64
_LEAST_STEPS, _LEAST_SHARE = 3, 0.25


class Unawaited:
    """FSDP and others communicate on side streams, and later make compute wait for those streams.

    Any thread may use it.
    """

    def __init__(self) -> None:
        self.by_stream: dict[int, dict[int, Issued]] = defaultdict(dict)
        """By stream and address: the calls that hold it up."""
        self._step_ends, self._steps_with_any = (0.0, 0.0, 0.0), 0

    def add(self, stream: int, calls: Sequence[Issued]) -> None:
        held = self.by_stream[stream]
        for call in calls:
            held[id(call)] = call
        while len(held) > _MOST_ON_A_STREAM:
            held.pop(next(iter(held.copy())), None)

    def on(self, stream: int | None) -> tuple[Issued, ...]:
        """Those that an event recorded on this stream now would follow. None is every stream."""
        if stream is None:
            each = tuple(self.by_stream.values())
            return tuple({key: c for calls in each for key, c in calls.copy().items()}.values())
        return tuple(self.by_stream[stream].values())

    def take(self, calls: Sequence[Issued]) -> tuple[Issued, ...]:
        """Compute waits for these. Returns those that it had not waited for before."""
        found = {}
        for held in tuple(self.by_stream.values()):
            for call in calls if held else ():
                if held.pop(id(call), None) is not None:
                    found[id(call)] = call
        return tuple(found.values())

    def let_go(self, call: Issued) -> None:
        if self.by_stream[BACKENDS_STREAM].pop(id(call), None) is not None:
            self.add(LET_GO, [call])

    def keep_being_left(self, now: float, steps: int) -> bool:
        """Call it as each step ends. True if the job must be waiting for its calls in some other way.

        The calls of the step before last should have been waited for by now, unless the job has kept their `Work`.
        """
        (began, ended, _), self._step_ends = self._step_ends, (*self._step_ends[1:], now)
        left = (
            c
            for stream in tuple(self.by_stream)
            if stream != BACKENDS_STREAM
            for c in self.on(stream)
        )
        if not any(began <= call.time < ended and _needs_a_wait(call) for call in left):
            return False
        self._steps_with_any += 1
        return self._steps_with_any >= max(_LEAST_STEPS, _LEAST_SHARE * steps)


def _needs_a_wait(call: Issued) -> bool:
    request = call.site.request
    return request.origin == "other" and request.name != "send" and len(call.site.group.ranks) > 1
