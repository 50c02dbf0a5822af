"""Two totals that rise outside the training thread. Our thread reads them, and shares them among steps.

Between two readings they are taken to rise evenly, so only sums over several steps are exact.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Mapping
from statistics import fmean
from typing import Any

from torch_otel.capture.system import cpu, loader_workers
from torch_otel.process.state import RankState

_MOST_READINGS = 1024


class HostCounters:
    """`queued` is the training thread's wait for a core, and `loading` its mean loader worker's work."""

    def __init__(self, state: RankState) -> None:
        self._state = state
        self._queued, self._loading = _Total(), _Total()
        self._activity: deque[tuple[float, float]] = deque(maxlen=16)

    def read_queue(self, now: float) -> None:
        if (driver := self._state.driver) and driver.native_id:
            seconds = cpu.queued_seconds(driver.native_id)
            self._queued.read(now, [{} if seconds is None else {driver: seconds}])

    def read_activity(self, now: float) -> None:
        """Call it while the rank makes no progress."""
        if (driver := self._state.driver) and (native_id := driver.native_id):
            seconds = cpu.used_seconds(native_id), cpu.queued_seconds(native_id)
            self._activity.append((now, sum(filter(None, seconds))))

    def activity(self, since: float) -> float | None:
        """The share of its last quiet seconds in which the training thread ran, or wanted to."""
        readings = [reading for reading in self._activity if reading[0] >= since]
        if len(readings) < 2 or readings[-1][0] <= readings[0][0]:
            return None
        (began, before), (ended, after) = readings[0], readings[-1]
        return round(min((after - before) / (ended - began), 1.0), 2)

    def read_loaders(self, now: float) -> dict[int, loader_workers.Work]:
        """By worker. Where we can't tell which loader feeds training, we take the busiest."""
        loaders = self._state.training_workers or self._state.loader_workers
        pools = [loader_workers.work_of(pids) for pids in loaders]
        busy = [{pid: work.seconds for pid, work in pool.items()} for pool in pools]
        self._loading.read(now, [*busy, self._state.prefetching])
        return {pid: work for pool in pools for pid, work in pool.items()}

    def until(self, ends: list[float]) -> dict[str, list[float]]:
        """For each of these steps, since the one before."""
        return {"queued": self._queued.share(ends), "loading": self._loading.share(ends)}


class _Total:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, float]] = deque(maxlen=_MOST_READINGS)
        self._sources: dict[Hashable, float] = {}
        self._total = 0.0
        self._taken: float | None = None

    def read(self, now: float, pools: list[Mapping[Any, float]]) -> None:
        """It rises by the most that any pool's mean has risen."""
        rises = (
            [s - self._sources.get(key, s) for key, s in pool.items()] for pool in pools if pool
        )
        self._total += max(map(fmean, rises), default=0.0)
        self._sources = {key: seconds for pool in pools for key, seconds in pool.items()}
        self._readings.append((now, self._total))

    def share(self, ends: list[float]) -> list[float]:
        if self._total:
            return list(map(self._take, ends))
        self._taken = 0.0
        return [0.0] * len(ends)

    def _take(self, time: float) -> float:
        readings = self._readings
        while len(readings) > 1 and readings[1][0] <= time:
            readings.popleft()
        before, total = readings[0] if readings else (time, 0.0)
        if len(readings) > 1 and time > before:
            after, later = readings[1]
            total += (later - total) * (time - before) / (after - before)
        taken, self._taken = self._taken, total
        return 0.0 if taken is None else total - taken
